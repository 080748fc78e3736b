# SACSoN / HuRoN (Hirose et al., UC Berkeley, 2023): a small indoor robot.
# Every value is a rough estimate, and is not pixel-accurate.
camera:
  width: 160
  height: 120
  fx: 60
  fy: 60
  cx: 80
  cy: 60
  lens: fisheye
  mount: {height: 0.27, pitch: 4}
horizon: 1.5
history_spacing: 0.4
scene_spacing: 0
