# SCAND (Karnan et al., UT Austin, 2022): the Spot robot, in GNM's 4:3 crop.
# The mount is an estimate from ground features; fits range from 0.70 to 0.85 m.
camera:
  width: 320
  height: 240
  fx: 202.7
  fy: 202.6
  cx: 159.7
  cy: 121.0
  mount: {height: 0.7}
horizon: 3.0
history_spacing: 0.6
scene_spacing: 0
