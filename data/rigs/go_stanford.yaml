# GO Stanford (Hirose et al., Stanford, 2018), as released with ViNT.
warning: This calibration is a guess, and frames are out of step with poses. Do not train on it.
camera:
  width: 160
  height: 120
  fx: 60
  fy: 60
  cx: 80
  cy: 60
  lens: fisheye
  mount: {height: 0.4, pitch: -5}
horizon: 1.0
history_spacing: 0.3
scene_spacing: 0
