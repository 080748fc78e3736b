// A ranking that has not been submitted. Plans are identified by index; a drawn plan is last.

const STORED_FIELDS = ["groups", "drawn", "noneAcceptable", "critiques", "gold", "seconds", "reopened"];

export class PendingRanking {
  groups = []; // Arrays of tied plan indices, best first.
  tieNext = false;
  drawn = null;
  noneAcceptable = false;
  critiques = {};
  gold = false;
  seconds = 0;
  reopened = false; // True for a saved ranking: the first selection resets the order.
  #startTime = performance.now();
  #lastRequest = {};

  constructor(task) {
    this.task = task;
  }

  static fromSubmission(task, submission) {
    const ranks = [...new Set(submission.places)].sort((a, b) => a - b);
    const indices = [...submission.places.keys()];
    return Object.assign(new PendingRanking(task), {
      groups: ranks.map((rank) => indices.filter((index) => submission.places[index] === rank)),
      drawn: submission.drawn,
      noneAcceptable: submission.none_acceptable,
      critiques: submission.critiques,
      gold: submission.gold,
      seconds: submission.seconds ?? 0,
      reopened: true,
    });
  }

  // The state is stored in sessionStorage, so that it survives a page reload.
  static loadState(task) {
    const stored = JSON.parse(sessionStorage.getItem(task.id)) ?? {};
    return Object.assign(new PendingRanking(task), stored);
  }

  saveState() {
    const stored = Object.fromEntries(STORED_FIELDS.map((name) => [name, this[name]]));
    sessionStorage.setItem(this.task.id, JSON.stringify({ ...stored, seconds: this.#getElapsedSeconds() }));
  }

  clearState() {
    sessionStorage.removeItem(this.task.id);
  }

  #getElapsedSeconds() {
    return Math.round(100 * this.seconds + (performance.now() - this.#startTime) / 10) / 100;
  }

  get plans() {
    return this.drawn ? [...this.task.plans, this.drawn] : this.task.plans;
  }

  // The last plan need not be selected, and no plan need be if all are rejected.
  get isComplete() {
    return this.noneAcceptable || this.groups.flat().length >= this.plans.length - 1;
  }

  // The rank of each plan, where 1 is best and 0 is unranked.
  get ranks() {
    const unselectedRank = this.isComplete ? this.groups.length + (this.tieNext ? 0 : 1) : 0;
    const getRank = (index) => this.groups.findIndex((group) => group.includes(index)) + 1;
    return this.plans.map((_, index) => getRank(index) || unselectedRank);
  }

  #deselectPlan(index) {
    this.groups = this.groups.map((group) => group.filter((other) => other !== index));
    this.groups = this.groups.filter((group) => group.length);
    Object.assign(this, { tieNext: false, reopened: false });
  }

  toggleSelection(index) {
    if (this.reopened) Object.assign(this, { groups: [], tieNext: false, reopened: false });
    if (this.groups.flat().includes(index)) return this.#deselectPlan(index);
    if (this.tieNext) this.groups.at(-1).push(index);
    else this.groups.push([index]);
    this.tieNext = false;
  }

  toggleTie() {
    this.tieNext = !this.tieNext && this.groups.length > 0;
  }

  removeLast() {
    if (this.tieNext) this.tieNext = false;
    else this.#deselectPlan(this.groups.flat().at(-1));
  }

  // A new path is ranked first. `points` = null removes the drawn path.
  setDrawnPath(points) {
    const index = this.task.plans.length;
    this.#deselectPlan(index);
    delete this.critiques[index];
    this.drawn = points;
    if (points) this.groups.unshift([index]);
  }

  // Unchanged content reuses its id, so that a retry is idempotent.
  buildRequest(skipped = null) {
    const ranking = { places: this.ranks, none_acceptable: this.noneAcceptable, gold: this.gold };
    const body = { task: this.task.id, drawn: this.drawn, critiques: this.critiques };
    Object.assign(body, skipped ? { skipped } : ranking);
    const content = JSON.stringify(body);
    if (content !== this.#lastRequest.content) {
      const words = [...crypto.getRandomValues(new Uint32Array(4))];
      this.#lastRequest = { content, id: words.map((word) => word.toString(16).padStart(8, "0")).join("") };
    }
    return { id: this.#lastRequest.id, body: { ...body, seconds: this.#getElapsedSeconds() } };
  }
}
