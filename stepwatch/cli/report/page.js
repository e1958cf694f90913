// What is in view, and the controls that change it. Every chart is drawn from this one state.

const CONFIG = { displayModeBar: false, showTips: false, doubleClick: false, showAxisRangeEntryBoxes: false };
const { runs, charts, stepsAround } = JSON.parse(document.getElementById("model").textContent);
const plots = [...document.querySelectorAll(".plot")];
const form = document.getElementById("zoom");
let zoom = null;
let round = 0;

const isShown = (line) => !runs[line.run].hidden;
const hasLines = (chart) => chart.lines.some(isShown);
const shownRuns = () => runs.filter((run) => !run.hidden);

function stepsInView() {
  const ends = shownRuns().flatMap((run) => [...run.span, ...run.failedAt]);
  return zoom ?? (ends.length ? [Math.min(...ends), Math.max(...ends)] : [0, 0]);
}

function readTheme() {
  const style = getComputedStyle(document.documentElement);
  const names = ["card", "muted", "line", "grid", "red", "amber", "zero", "middle"];
  return Object.fromEntries(names.map((name) => [name, style.getPropertyValue(`--${name}`).trim()]));
}

// Round steps, as many as fit in full digits.
function tickInterval([from, to], width) {
  const room = Math.max(1, Math.floor((width - 90) / (24 + 7 * String(Math.round(to)).length)));
  const least = Math.max(1, (to - from) / Math.min(room, 8));
  const power = 10 ** Math.floor(Math.log10(least));
  return power * [1, 2, 5, 10].find((factor) => power * factor >= least);
}

function layoutOf(figure, chart, plot, range, theme) {
  const failed = shownRuns().flatMap((run) => run.failedAt).filter((step) => step >= range[0] && step <= range[1]);
  const line = { color: theme.red, width: 1, dash: "dot" };
  return {
    width: plot.clientWidth,
    height: plot.clientHeight,
    font: { family: "system-ui, sans-serif", size: 11, color: theme.muted },
    paper_bgcolor: theme.card,
    plot_bgcolor: theme.card,
    margin: { l: 56, r: 24, t: 10, b: 40 },
    showlegend: false,
    hovermode: false,
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom", // a finger must scroll
    shapes: failed.map((step) => ({ type: "line", yref: "paper", y0: 0, y1: 1, x0: step, x1: step, line })),
    xaxis: {
      title: { text: "step", standoff: 4, font: { size: 11 } },
      type: "linear",
      range: [...range],
      dtick: tickInterval(range, plot.clientWidth - (chart.grid ? 130 : 0)),
      tickformat: "d",
      tickangle: 0,
      showgrid: false,
      zeroline: false,
      linecolor: theme.line,
      ticks: "outside",
      tickcolor: theme.line,
      ticklen: 3,
    },
    yaxis: {
      ...figure.yaxis,
      title: { ...figure.yaxis.title, font: { size: 11 } },
      fixedrange: true,
      zeroline: false,
      automargin: true,
      ticklabelstandoff: 3,
    },
    ...figure.layout,
  };
}

function listen(chart, plot) {
  plot.on("plotly_relayout", (change) => {
    if (!("xaxis.range[0]" in change || "xaxis.range[1]" in change)) return;
    const [from, to] = plot.layout.xaxis.range;
    zoomTo(Math.round(from), Math.round(to));
  });
  plot.on("plotly_doubleclick", zoomOut);
  for (const kind of ["pointermove", "pointerup"]) {
    plot.addEventListener(kind, (event) => showTooltip(plot, chart.figure, event));
  }
  plot.addEventListener("pointerleave", (event) => event.pointerType === "touch" || hideTooltip());
  plot.parentElement.querySelector("button")?.addEventListener("click", () => {
    chart.log = !chart.figure.log;
    draw(chart);
  });
}

async function draw(chart) {
  const plot = plots[chart.index];
  const siblings = chart.grid ? charts.filter((each) => each.grid && each.title === chart.title && hasLines(each)) : [];
  await Promise.all([chart, ...siblings].map(load));
  if (!hasLines(chart)) return;
  const [[from, to], theme] = [stepsInView(), readTheme()];
  const margin = Math.max(0.5, zoom ? 0 : (to - from) / 100);
  const range = [from - margin, to + margin];
  const figure = (chart.figure = chart.grid
    ? heatmapFigure(chart, siblings, range, plot.clientWidth, theme)
    : curveFigure(chart, range, plot.clientWidth, theme));
  const layout = layoutOf(figure, chart, plot, range, theme);
  if (layout.shapes.length) figure.legend.push({ text: "the failure", mark: "failed", color: theme.red });
  const entry = ({ text, mark, color, loud }) => element("span", loud ? "loud" : "", mark ? swatch(mark, color) : "", text);
  plot.nextElementSibling.replaceChildren(...figure.legend.map(entry));

  const button = plot.parentElement.querySelector("button");
  if (button) Object.assign(button, { hidden: !figure.positive, ariaPressed: figure.log });
  const isNew = !plot.layout;
  const drawn = Plotly.react(plot, figure.data, layout, CONFIG);
  if (isNew) listen(chart, plot);
  await drawn;
}

// The chart nearest to the window is always next, and a later round takes over from an earlier one.
async function drawAll() {
  const own = ++round;
  delete document.body.dataset.drawn;
  hideTooltip();
  if (form) {
    [form.from.value, form.to.value] = stepsInView();
    form.all.disabled = !zoom;
  }
  for (const chart of charts) plots[chart.index].parentElement.hidden = !hasLines(chart);
  const waiting = new Set(charts.filter(hasLines));
  const distance = (chart) => Math.abs(plots[chart.index].getBoundingClientRect().top - innerHeight / 3);
  while (waiting.size) {
    await new Promise((resolve) => setTimeout(resolve)); // the page is usable in between
    if (own !== round) return;
    const chart = smallest(waiting, distance);
    waiting.delete(chart);
    await draw(chart).catch(reportError);
  }
  if (own === round) document.body.dataset.drawn = "true";
}

function zoomTo(from, to) {
  zoom = [Math.max(0, from), Math.max(0, to)];
  drawAll();
}

function zoomOut() {
  zoom = null;
  drawAll();
}

// To the chart that shows the finding's key, with the steps around it.
function showFinding({ step, key, run }) {
  const shows = (chart) => chart.lines.some((line) => line.key === key && line.run === Number(run));
  const chart = charts.find(shows) ?? charts.find((each) => each.title === key && hasLines(each)) ?? charts.find(hasLines);
  if (chart) plots[chart.index].scrollIntoView({ block: "center" });
  const ends = [...runs[run].span, ...runs[run].failedAt, Number(step)];
  zoomTo(Math.max(step - stepsAround, Math.min(...ends)), Math.min(Number(step) + stepsAround, Math.max(...ends)));
}

charts.forEach((chart, index) => (chart.index = index));
for (const box of document.querySelectorAll("input[data-run]")) {
  box.addEventListener("change", () => {
    runs[box.dataset.run].hidden = !box.checked;
    for (const part of document.querySelectorAll(`[data-of="${box.dataset.run}"]`)) part.hidden = !box.checked;
    drawAll();
  });
}
for (const button of document.querySelectorAll("button[data-step]")) {
  button.addEventListener("click", () => showFinding(button.dataset));
}
form?.addEventListener("change", ({ target }) => {
  const [from, to] = [form.from, form.to].map((field) => Math.round(field.valueAsNumber));
  // One end that is typed beyond the other takes it along.
  if (from > to) return target === form.to ? zoomTo(to - 2 * stepsAround, to) : zoomTo(from, from + 2 * stepsAround);
  if (from <= to) zoomTo(from, to);
});
form?.all.addEventListener("click", zoomOut);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawAll);
let windowWidth = innerWidth;
addEventListener("resize", () => {
  if (innerWidth !== windowWidth) drawAll();
  windowWidth = innerWidth;
});
drawAll();
