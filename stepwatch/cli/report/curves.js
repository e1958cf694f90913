// A chart of one key, drawn anew from all its values for the steps in view.

const MOST_POINTS_WITH_DOTS = 120;
const FEWEST_POINTS_WITH_TREND = 300;
const TREND_POINTS = 100;
const MARK_RADIUS = 7;
const NEARBY_PIXELS = 40;
const NONFINITE_HEIGHT = 0.98;

// Call `visit` with the indices at which each of `count` equal parts of the view starts and ends.
function forEachPart(line, range, count, visit) {
  let [start, last] = indicesIn(line, range);
  for (let part = 1; part <= count; part++) {
    const end = part === count ? last : firstFrom(line, range[0] + ((range[1] - range[0]) * part) / count);
    if (end > start) visit(start, end);
    start = Math.max(start, end);
  }
}

// The indices to draw. Where values crowd, the ends and extremes of two pixels look like them all.
function visiblePoints(line, range, width) {
  const [finite, nonfinite] = [[], []];
  const { values } = line;
  forEachPart(line, range, Math.ceil(width / 2), (start, end) => {
    let [first, low, high, last, bad] = [-1, -1, -1, -1, -1];
    for (let i = start; i < end; i++) {
      if (!Number.isFinite(values[i])) {
        if (bad < 0) bad = i;
        continue;
      }
      if (first < 0) first = low = high = i;
      if (values[i] < values[low]) low = i;
      if (values[i] > values[high]) high = i;
      last = i;
    }
    if (first >= 0) finite.push(...new Set([first, low, high, last].sort((a, b) => a - b)));
    if (bad >= 0) nonfinite.push(bad);
  });
  const [start, end] = indicesIn(line, range);
  const rings = new Map(); // the largest spike of each pixel
  for (const i of line.spikes.map((step) => indexOfStep(line, step))) {
    if (i < start || i >= end || !Number.isFinite(values[i])) continue;
    const pixel = Math.floor((width * (line.steps[i] - range[0])) / (range[1] - range[0]));
    if (!(Math.abs(values[rings.get(pixel)]) > Math.abs(values[i]))) rings.set(pixel, i);
  }
  return { line, finite, nonfinite, spikes: [...rings.values()], start, end };
}

function traceOf(line, indices, unit) {
  return {
    x: indices.map((i) => (i === null ? null : line.steps[i])),
    y: indices.map((i) => (i === null ? null : line.values[i] / unit)),
    mode: "markers",
    cliponaxis: false,
  };
}

function lineTrace(chart, { line, finite, start, end }, width) {
  const { pieces, steps } = line;
  // A break of under a pixel would only turn the line into dust. Its cross or legend tells of it.
  const pixel = (steps[end - 1] - steps[start]) / width;
  const breaks = (a, b) => pieces[a] !== pieces[b] && steps[b] - steps[a] > 2 * pixel;
  const indices = finite.flatMap((i, k) => (k && breaks(finite[k - 1], i) ? [null, i] : [i]));
  const { color, dash } = runs[line.run];
  // A value between two gaps has no line to be seen by. Nothing lies between two ranks.
  const alone = indices.map((i, k) => i !== null && indices[k - 1] == null && indices[k + 1] == null);
  const dotted = chart.ranks || end - start <= MOST_POINTS_WITH_DOTS;
  return {
    ...traceOf(line, indices, chart.unit),
    mode: chart.ranks ? "markers" : dotted || alone.includes(true) ? "lines+markers" : "lines",
    line: { color, dash, width: 1.3, simplify: false },
    marker: { color, size: dotted ? 4 : alone.map((dot) => 4 * dot), line: { width: 0 } },
  };
}

// A median, which a spike does not bend. The extremes that thinning keeps would bias it.
function trendTrace(chart, { line, start, end }, range) {
  if (chart.ranks || line.stride > 1 || end - start < FEWEST_POINTS_WITH_TREND) return null;
  const [x, y] = [[], []];
  forEachPart(line, range, Math.min(TREND_POINTS, Math.round((end - start) / 9)), (from, to) => {
    const broken = line.pieces[Math.max(from - 1, 0)] !== line.pieces[to - 1];
    x.push((line.steps[from] + line.steps[to - 1]) / 2);
    y.push(broken ? null : roughMedian(line.values.subarray(from, to)) / chart.unit);
  });
  const { color, dash } = runs[line.run];
  return y.some(Number.isFinite) ? { x, y, mode: "lines", line: { color, dash, width: 1.7 } } : null;
}

function valueAxis(chart, values, theme) {
  const [low, high] = [smallest(values, (value) => value), smallest(values, (value) => -value)];
  const [positive, size] = [low > 0, Math.max(high, -low)];
  const log = positive && (chart.log ?? high > LOG_SCALE_RATIO * roughMedian(values));
  const counts = !log && values.every(Number.isInteger) && size < 1e15;
  const yaxis = {
    title: { text: plain(chart.axis) + (log ? ", log scale" : ""), standoff: 6 },
    type: log ? "log" : "linear",
    // Around a lone value, plotly would leave a margin of 1, whatever its size.
    ...(low === high && low && !log && !counts ? { range: [low - Math.abs(low) / 10, low + Math.abs(low) / 10] } : { autorange: true }),
    gridcolor: theme.grid,
    exponentformat: !log && size > 1 && size < 1e7 ? "none" : "e",
    minorloglabels: "complete",
    showticklabels: values.length > 0,
    tickformat: counts ? ",d" : "",
    dtick: counts && high - low < 6 ? 1 : null,
    nticks: 6,
  };
  return { yaxis, log, positive };
}

// The logged value that the pointer means, and each other run's nearest, each with its own step.
function pointAt(chart, views, pointer, place) {
  const at = (line, index) => {
    const [step, value] = [line.steps[index], line.values[index]];
    const y = Number.isFinite(value) ? place.y(value / chart.unit) : place.share(NONFINITE_HEIGHT);
    return { line, step, value, x: place.x(step), y };
  };
  const across = (point) => Math.abs(point.x - pointer.x);
  const distance = (point) => Math.hypot(across(point), point.y - pointer.y);
  const pick = (some) => {
    const points = (...kinds) => some.flatMap((view) => kinds.flatMap((kind) => view[kind].map((i) => at(view.line, i))));
    const crowded = some.some((view) => view.end - view.start > place.width / 3);
    const [ring, all] = [smallest(points("spikes"), distance), points("finite", "nonfinite")];
    const isOnRing = ring && distance(ring) <= MARK_RADIUS;
    if (isOnRing && (crowded || distance(ring) <= distance(smallest(all, distance)))) return ring;
    const nearest = smallest(all, across);
    if (!nearest || across(nearest) > NEARBY_PIXELS) return undefined;
    return smallest(all.filter((point) => across(point) <= across(nearest) + (crowded ? 3 : 0.01)), distance);
  };
  const first = pick(views);
  if (!first) return null;
  const others = views.filter((view) => view.line !== first.line).flatMap((view) => {
    const index = indexOfStep(view.line, first.step);
    return index < 0 ? (pick([view]) ?? []) : at(view.line, index);
  });
  const entries = [first, ...others].map(({ line, step, value }) => ({
    step,
    color: runs[line.run].color,
    name: runs.length > 1 ? runs[line.run].short : line.key,
    value: formatValue(value / chart.unit) + (chart.unit > 1 && Number.isFinite(value) ? " GiB" : ""),
    note: line.spikes.includes(step) ? "spike" : "",
  }));
  return { x: first.x, y: first.y, entries };
}

function curveFigure(chart, range, width, theme) {
  const lines = chart.lines.filter(isShown);
  const views = lines.map((line) => visiblePoints(line, range, width));
  const [data, overlays, marks] = [[], [], new Map()];
  for (const view of views) {
    const { line, spikes, nonfinite, start, end } = view;
    const trend = trendTrace(chart, view, range);
    data.push({ ...lineTrace(chart, view, width), opacity: trend ? 0.4 : 1 });
    if (trend) {
      overlays.push(trend);
      marks.set("pale: values, solid: local median", {});
    }
    if (spikes.length) {
      const marker = { symbol: "circle-open", size: 10, color: theme.amber, line: { width: 2 } };
      overlays.push({ ...traceOf(line, spikes, chart.unit), marker });
      marks.set("spike", { mark: "ring", color: theme.amber });
    }
    if (nonfinite.length) {
      const marker = { symbol: "x", size: 7, color: theme.red };
      const top = { y: nonfinite.map(() => NONFINITE_HEIGHT), yaxis: "y2", marker };
      overlays.push({ ...traceOf(line, nonfinite, chart.unit), ...top });
      marks.set("NaN or infinity", { mark: "cross", color: theme.red });
    }
    if (line.gaps.subarray(start + 1, end).includes(1)) marks.set("gap: not logged", {});
  }
  if (views.every((view) => view.start === view.end)) marks.set("No value in these steps", { loud: true });

  const values = views.flatMap(({ line, finite }) => finite.map((i) => line.values[i] / chart.unit));
  return {
    ...valueAxis(chart, values, theme),
    data: [...data, ...overlays],
    layout: { yaxis2: { overlaying: "y", range: [0, 1], visible: false, fixedrange: true } },
    legend: [
      ...(runs.length > 1 ? lines : []).map(({ run }) => ({ text: runs[run].short, mark: `line ${runs[run].dash}`, color: runs[run].color })),
      ...[...marks].map(([text, entry]) => ({ text, ...entry })),
      ...thinningLegend(lines),
    ],
    pointAt: (pointer, place) => pointAt(chart, views, pointer, place),
  };
}
