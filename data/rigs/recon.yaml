# RECON (Shah et al., UC Berkeley, 2021): a Jackal. The intrinsics are those published with ViNT.
# The mount is an estimate: with the published one (0.95 m, level), projected paths drift.
camera:
  width: 640
  height: 480
  fx: 272.547
  fy: 266.358
  cx: 320
  cy: 220
  lens: plumb_bob
  distortion: [-0.038483, -0.010456, 0.003930, -0.001007, 0]
  mount: {height: 0.5, pitch: -8}
horizon: 2.0
history_spacing: 0.5
scene_spacing: 0
