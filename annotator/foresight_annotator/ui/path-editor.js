// A path that is drawn by clicking, dragging or the arrow keys, in normalized image coordinates.

const DIRECTIONS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
const MIN_POINT_DISTANCE = 0.012;
const MAX_POINTS = 1000;

const clampToImage = (point) => point.map((value) => Math.min(1, Math.max(0, value)));

export class PathEditor {
  points = [];
  cursor = [0.5, 1];

  setCursor(point) {
    this.cursor = clampToImage(point);
  }

  moveCursor(key, isFineStep) {
    const stepSize = isFineStep ? 0.015 : 0.05;
    this.setCursor(this.cursor.map((value, axis) => value + stepSize * DIRECTIONS[key][axis]));
  }

  addPoint() {
    const last = this.points.at(-1);
    if (last && Math.hypot(...last.map((value, axis) => value - this.cursor[axis])) < MIN_POINT_DISTANCE) return;
    if (this.points.length === MAX_POINTS) throw new Error(`A path is limited to ${MAX_POINTS} points: finish it here.`);
    this.points.push(this.cursor);
  }

  // Returns the points starting at the lower end, where the robot is, or null if there are fewer than 2.
  getPath() {
    if (this.points.length < 2) return null;
    return this.points[0][1] >= this.points.at(-1)[1] ? this.points : this.points.toReversed();
  }
}
