# TartanDrive (Triest et al., CMU, 2022): an all-terrain vehicle. The published 1024x544
# intrinsics are scaled without cropping, so pixels are not square. The mount is an estimate.
camera:
  width: 320
  height: 240
  fx: 149.25
  fy: 210.71
  cx: 156.1
  cy: 111.2
  mount: {height: 1.8, pitch: 14}
horizon: 7.0
history_spacing: 1.5
scene_spacing: 0
