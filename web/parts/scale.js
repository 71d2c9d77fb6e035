// From values to places on an axis, and back.

/** Round numbers between `low` and `high`. @param {number} unit what they are to be round in */
export function ticks(low, high, count, unit = 1) {
  const rough = (high - low) / unit / count;
  const power = 10 ** Math.floor(Math.log10(rough));
  return multiples(low, high, unit * power * [1, 2, 5, 10].find((factor) => factor * power >= rough * 0.999));
}

export function timeTicks(low, high, count) {
  const step = [1, 2, 5, 15, 30, 60, 120, 300, 900, 1800, 3600, 7200, 21600, 43200].find(
    (it) => it * 1000 >= (high - low) / count,
  );
  return high - low < 2000
    ? ticks(low, high, count)
    : step
      ? multiples(low, high, step * 1000)
      : ticks(low, high, count, 86_400_000);
}

function multiples(low, high, step) {
  const first = Math.ceil(low / step);
  return Array.from(
    { length: Math.min(20, Math.floor(high / step) - first + 1) || 0 },
    (_, index) => (first + index) * step,
  );
}

/** Over all the values, from the place `from` to the place `to`. */
export function scale(values, [from, to], { isLog = false, margin = 0 } = {}) {
  const [into, outOf] = isLog ? [Math.log10, (power) => 10 ** power] : [Number, Number];
  const usable = values.map((value) => into(value)).filter(Number.isFinite);
  let [low, high] = usable.length
    ? [usable.reduce((a, b) => Math.min(a, b)), usable.reduce((a, b) => Math.max(a, b))]
    : [0, 1];
  const room = high > low ? (high - low) * margin : Math.abs(low) / 10 || 1;
  [low, high] = [low - room, high + room];
  return {
    low: outOf(low),
    high: outOf(high),
    place: (value) => from + ((into(value) - low) / (high - low)) * (to - from),
    value: (place) => outOf(low + ((place - from) / (to - from)) * (high - low)),
    ticks: (count, unit) =>
      isLog && high - low > 1.5
        ? ticks(low, high, count).filter(Number.isInteger).map(outOf)
        : ticks(outOf(low), outOf(high), count, unit),
  };
}
