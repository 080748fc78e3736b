# KITTI odometry (Geiger, Lenz and Urtasun, 2012). Each sequence's calib.txt has its intrinsics.
# The nearest 6 m of road is out of view.
mount: {height: 1.65}
poses: camera
horizon: 20
history_spacing: 3
top_speed: 50
