# Steering by a latent: six demonstrated routes, then a barrier and one new demonstration.
pdp: {}
