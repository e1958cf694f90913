// One statistic of one run, by layer and step, drawn anew for the steps in view.

const MOST_LAYER_LABELS = 64;
const MOST_CELLS = 40000;
const FEWEST_COLUMNS = 120;
const FEWEST_COLUMNS_OF_THINNED = 12;
const [NOT_LOGGED, THINNED_OUT] = [-1, -2];

function extremesOf(chart) {
  let [low, high, least] = [Infinity, -Infinity, Infinity];
  for (const { values } of chart.lines) {
    for (let i = 0; i < values.length; i++) {
      const value = values[i];
      if (!Number.isFinite(value)) continue;
      if (value < low) low = value;
      if (value > high) high = value;
      if (value > 0 && value < least) least = value;
    }
  }
  return { low, high, least };
}

// The runs that are shown share one scale.
function colorScale(siblings, theme) {
  const extremes = siblings.map((chart) => (chart.extremes ??= extremesOf(chart)));
  let zmin = Math.min(...extremes.map((each) => each.low));
  let zmax = Math.max(...extremes.map((each) => each.high));
  const least = Math.min(...extremes.map((each) => each.least));
  const log = zmin >= 0 && zmax > LOG_SCALE_RATIO * least;
  const colorbar = { thickness: 8, outlinewidth: 0, xpad: 4, ypad: 0, tickformat: ".3~g" };
  let colorscale = "Viridis";
  if (log) {
    [zmin, zmax] = [Math.log10(least), Math.log10(zmax)];
    const ticks = [];
    for (let tick = Math.ceil(zmin); tick <= zmax; tick += Math.ceil((zmax - zmin) / 5)) ticks.push(tick);
    colorbar.tickvals = ticks.length > 1 ? ticks : [zmin, (zmin + zmax) / 2, zmax];
    colorbar.ticktext = colorbar.tickvals.map((tick) => {
      const value = Number((10 ** tick).toPrecision(2));
      return value < 1e6 ? `${value}` : value.toExponential();
    });
  } else if (zmin < 0 && zmax > 0) {
    zmax = Math.max(-zmin, zmax);
    zmin = -zmax;
    colorscale = [[0, "#7b4aa8"], [0.5, theme.middle], [1, "#178a6d"]];
  } else if (!(zmin < zmax)) {
    zmin = Number.isFinite(zmin) ? zmin : 0;
    zmax = zmin + (Math.abs(zmin) || 1);
  }
  return { log, trace: { zmin, zmax, colorbar, colorscale } };
}

// For each cell, the index of the value that it shows.
function chooseValues(line, { first, size, count }, shade) {
  let start = firstFrom(line, first);
  return Int32Array.from({ length: count }, (_, cell) => {
    const [from, to] = [start, (start = firstFrom(line, first + (cell + 1) * size))];
    if (to === from) return standIn(line, to, first + cell * size + (size - 1) / 2);
    return to - from === 1 ? from : standingOut(line.values, from, to, shade);
  });
}

// The value least like those around it, so that neither a spike nor a collapse is hidden.
function standingOut(values, from, to, shade) {
  let [low, high, zero, zeros] = [from, from, -1, 0];
  for (let i = from; i < to; i++) {
    if (!Number.isFinite(values[i])) return i;
    if (values[i] < values[low]) low = i;
    if (values[i] > values[high]) high = i;
    if (values[i] === 0 && zeros++ === 0) zero = i;
  }
  const [start, end] = [Math.max(0, 2 * from - to), Math.min(values.length, 2 * to - from)];
  const around = Array.from({ length: 16 }, (_, k) => values[start + Math.floor((k * (end - start)) / 16)]);
  const others = around.filter((value) => Number.isFinite(value) && value !== 0).sort((a, b) => a - b);
  if (others.length < 4) return -values[low] > values[high] ? low : high;
  if (zeros) return zero;
  // Between the quartiles, since thinning leaves only highs and lows.
  const usual = (shade(others[others.length >> 2]) + shade(others.at(-1 - (others.length >> 2)))) / 2;
  // The highest, unless the lowest is far odder: mere noise would speckle the map.
  return usual - shade(values[low]) > 3 * (shade(values[high]) - usual) ? low : high;
}

// For a cell with no value of its own. A value that is logged every few steps stands for them.
function standIn(line, next, step) {
  const { steps, gaps, every, stride } = line;
  const nearest = next >= steps.length || step - steps[next - 1] <= steps[next] - step ? next - 1 : next;
  if (Math.abs(steps[nearest] - step) <= every / 2) return nearest;
  return stride > 1 && next > 0 && next < steps.length && !gaps[next] ? THINNED_OUT : NOT_LOGGED;
}

function columnsFor(lines, range, width) {
  const first = Math.ceil(range[0]);
  const span = Math.max(1, Math.floor(range[1]) - first + 1);
  let size = Math.ceil(span / Math.max(FEWEST_COLUMNS, Math.min((width - 220) / 2, MOST_CELLS / lines.length)));
  // Cells that each hold a kept value, for as long as that leaves a picture.
  const kept = Math.max(...lines.map(({ stride, every }) => (stride > 1 ? 2 * stride * every : 1)));
  const whole = lines.every((line) => {
    const [start, end] = indicesIn(line, range);
    return line.stride === 1 || (end - start) * line.every > span / 2;
  });
  if (!whole && span / kept >= FEWEST_COLUMNS_OF_THINNED) size = Math.max(size, kept);
  return { first, size, count: Math.ceil(span / size) };
}

function heatmapFigure(chart, siblings, range, width, theme) {
  const { lines } = chart;
  const columns = columnsFor(lines, range, width);
  const { first, size, count } = columns;
  const scale = colorScale(siblings, theme);
  const shade = scale.log ? Math.log10 : (value) => value;
  const chosen = lines.map((line) => chooseValues(line, columns, shade));
  const cells = (paint) => lines.map((line, y) => Array.from(chosen[y], (i) => paint(line.values[i], i)));

  const shared = { type: "heatmap", x0: first + (size - 1) / 2, dx: size };
  const z = cells((value) => (Number.isFinite(value) && value !== 0 ? shade(value) : null));
  const data = [{ ...shared, ...scale.trace, z }];
  const legend = [{ text: `colour: ${chart.title}${scale.log ? ", log scale" : ""}` }];
  // What the scale has no colour for, or would hide, is painted over it.
  for (const [text, color, test] of [
    ["exactly 0", theme.zero, (value) => value === 0],
    ["NaN or infinity", theme.red, (value, i) => i >= 0 && !Number.isFinite(value)],
    ["thinned out", theme.line, (_, i) => i === THINNED_OUT],
  ]) {
    if (!lines.some((line, y) => chosen[y].some((i) => test(line.values[i], i)))) continue;
    const mask = cells((value, i) => (test(value, i) ? 1 : null));
    data.push({ ...shared, z: mask, colorscale: [[0, color], [1, color]], showscale: false });
    legend.push({ text, mark: "cell", color });
  }
  legend.push({ text: "not logged", mark: "cell", color: theme.card });
  const every = Math.min(...lines.map((line) => line.every));
  if (size > every) legend.push({ text: `a cell: the value that stands out in ${inFull(size)} steps` });
  else if (every > 1) legend.push({ text: `logged every ${inFull(every)} steps` });

  const skip = Math.ceil(lines.length / MOST_LAYER_LABELS);
  if (skip > 1) legend.push({ text: `one layer in ${skip} is labelled` });
  const labelled = lines.map((_, y) => y).filter((y) => y % skip === 0);
  const yaxis = {
    title: { text: "layer", standoff: 6 },
    tickvals: labelled,
    ticktext: labelled.map((y) => plain(lines[y].short)),
    tickfont: { size: 10 },
    range: [lines.length - 0.5, -0.5],
    showgrid: false,
    ticks: "",
  };
  const pointAt = (pointer, place) => {
    const y = Math.min(lines.length - 1, Math.floor((lines.length * (pointer.y - place.share(1))) / place.height));
    const cell = Math.floor((place.step(pointer.x) - first + 0.5) / size);
    const [line, index] = [lines[y], chosen[y][cell]];
    if (index === undefined) return null;
    const absent = { step: Math.round(place.step(pointer.x)), note: index === THINNED_OUT ? "thinned out" : "not logged" };
    const entry = index < 0 ? absent : { step: line.steps[index], value: formatValue(line.values[index]) };
    return { x: pointer.x, y: place.y(y), entries: [{ ...entry, name: line.layer }] };
  };
  // No line for the failure, as it would hide the red cells under it.
  return { data, yaxis, layout: { shapes: [] }, legend: [...legend, ...thinningLegend(lines)], pointAt };
}
