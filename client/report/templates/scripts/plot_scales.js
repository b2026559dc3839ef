// Where things lie on the plot. Its height is logarithmic, with a lane above for errors that have no size, such as
// that of a NaN, and lanes below for exact results and for records that have no score.

const LANE = 17;

/** The powers of ten between which the scores lie. Smaller ones than the lowest are drawn at the lowest. */
function powersOf({ records, limit }) {
  let [least, most] = [limit ?? Infinity, limit ?? 0];
  for (const { score } of records) {
    if (score > 0 && score < Infinity) [least, most] = [Math.min(least, score), Math.max(most, score)];
  }
  if (!most) return [-1, 1];
  const highest = Math.floor(Math.log10(most)) + 1;
  return [Math.max(Math.min(Math.floor(Math.log10(least)), highest - 2), limit ? -4 : -17), highest];
}

class Scales {
  /** `range` has the orders of the first and the last record in view. */
  constructor(canvas, range, [lowest, highest]) {
    Object.assign(this, { range, lowest, highest });
    [this.left, this.right] = [canvas.clientWidth < 500 ? 80 : 92, canvas.clientWidth - 16];
    [this.top, this.bottom] = [52, canvas.clientHeight - 2 * LANE - 26];
    this.lanes = { beyond: this.top - LANE, exact: this.bottom + LANE, none: this.bottom + 2 * LANE };
    this.pitch = (this.right - this.left) / (range[1] - range[0] + 1);
  }

  x(order) {
    return this.left + (order - this.range[0] + 0.5) * this.pitch;
  }

  orderAt(x) {
    return Math.floor((x - this.left) / this.pitch) + this.range[0];
  }

  y({ score }) {
    if (score === null) return this.lanes.none;
    if (score === Infinity) return this.lanes.beyond;
    return score ? this.heightOf(Math.log10(score)) : this.lanes.exact;
  }

  heightOf(power) {
    const share = (Math.max(power, this.lowest) - this.lowest) / (this.highest - this.lowest);
    return this.bottom - share * (this.bottom - this.top);
  }

  /** The powers of ten that have room for a label. */
  get powerTicks() {
    const stride = Math.ceil(((this.highest - this.lowest) * 15) / (this.bottom - this.top));
    return multiplesOf(stride, this.lowest, this.highest);
  }

  get orderTicks() {
    const rough = 80 / this.pitch;
    const unit = 10 ** Math.max(0, Math.floor(Math.log10(rough)));
    return multiplesOf([1, 2, 5, 10].map((n) => n * unit).find((n) => n >= rough), ...this.range);
  }
}

function multiplesOf(stride, first, last) {
  const multiples = [];
  for (let n = Math.ceil(first / stride) * stride; n <= last; n += stride) multiples.push(n);
  return multiples;
}
