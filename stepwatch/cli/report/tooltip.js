// Plotly's own labels match drawn points by distance, which puts values under another's step.
// These come from the logged values, and wrap in a narrow window.

const tooltip = document.getElementById("tooltip");
const pin = document.getElementById("pin");

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

function swatch(mark, color) {
  const made = element("i", `mark ${mark}`);
  made.style.color = color;
  return made;
}

// Between the chart's units and the window's pixels.
function placeOf(plot) {
  const { left, top, width, height } = plot.querySelector(".nsewdrag").getBoundingClientRect();
  const { xaxis, yaxis } = plot.layout;
  const [[x0, x1], [y0, y1]] = [xaxis.range, yaxis.range];
  const share = (part) => top + height * (1 - part);
  return {
    width,
    height,
    share,
    x: (step) => left + (width * (step - x0)) / (x1 - x0),
    y: (value) => share(((yaxis.type === "log" ? Math.log10(value) : value) - y0) / (y1 - y0)),
    step: (x) => x0 + ((x - left) * (x1 - x0)) / width,
    holds: ({ x, y }) => x >= left && x <= left + width && y >= top && y <= top + height,
  };
}

function hideTooltip() {
  tooltip.hidden = pin.hidden = true;
}

function showTooltip(plot, figure, event) {
  const [pointer, place] = [{ x: event.clientX, y: event.clientY }, placeOf(plot)];
  const found = place.holds(pointer) && figure.pointAt(pointer, place);
  if (!found) return hideTooltip();
  const steps = [...new Set(found.entries.map((entry) => entry.step))];
  const row = ({ color, name, value = "", note = "" }) =>
    element("p", "", element("span", "", color ? swatch("dot", color) : "", name), element("em", "", note), element("b", "", value));
  const group = (step) =>
    element("div", "", element("h4", "", `step ${step}`), ...found.entries.filter((entry) => entry.step === step).map(row));
  tooltip.replaceChildren(...steps.map(group));
  tooltip.hidden = pin.hidden = false;

  const { clientWidth, clientHeight } = document.documentElement;
  const { offsetWidth: width, offsetHeight: height } = tooltip;
  const x = Math.max(4, Math.min(pointer.x + 14, clientWidth - width - 4));
  const y = pointer.y + 18 + height < clientHeight ? pointer.y + 18 : Math.max(4, pointer.y - 14 - height);
  tooltip.style.translate = `${x}px ${y}px`;
  pin.style.translate = `${found.x}px ${found.y}px`;
}

addEventListener("scroll", hideTooltip);
