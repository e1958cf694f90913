"use strict";

// Unpacking a chart's lines, finding steps in them, and putting numbers into words.
// A line is one key of one run: a curve, or a layer of a heat map. packing.py is the other end.

const ARRAYS = { u1: Uint8Array, u2: Uint16Array, u4: Uint32Array, f4: Float32Array, f8: Float64Array };
const LOG_SCALE_RATIO = 30;

async function inflate(text) {
  const binary = atob(text);
  const bytes = new Uint8Array(binary.length);
  for (let i = 0; i < binary.length; i++) bytes[i] = binary.charCodeAt(i);
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  return new Uint8Array(await new Response(stream).arrayBuffer());
}

function fromPlanes(planes, count, Type) {
  const width = Type.BYTES_PER_ELEMENT;
  const bytes = new Uint8Array(count * width);
  for (let plane = 0; plane < width; plane++) {
    for (let i = 0; i < count; i++) bytes[i * width + plane] = planes[plane * count + i];
  }
  return new Type(bytes.buffer);
}

// `gaps` marks the values before which the key was not logged for long. Two values are joined by a
// line only if they have the same number in `pieces`.
async function unpack(line, text) {
  let bytes = await inflate(text);
  const [intervals, values, gaps] = line.types.map((type) => {
    const numbers = fromPlanes(bytes, line.count, ARRAYS[type]);
    bytes = bytes.subarray(numbers.byteLength);
    return numbers;
  });
  const [steps, pieces] = [new Float64Array(line.count), new Int32Array(line.count)];
  steps[0] = line.first;
  for (let i = 1; i < line.count; i++) {
    steps[i] = steps[i - 1] + intervals[i];
    pieces[i] = pieces[i - 1] + (gaps[i] || !Number.isFinite(values[i - 1]) ? 1 : 0);
  }
  Object.assign(line, { steps, values, gaps, pieces });
}

function load(chart) {
  const texts = () => document.getElementById(`values-${chart.index}`).textContent.split(" ");
  return (chart.loaded ??= Promise.all(texts().map((text, i) => unpack(chart.lines[i], text))));
}

// The index of the first value at or after `step`.
function firstFrom({ steps }, step) {
  let [low, high] = [0, steps.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (steps[middle] < step) low = middle + 1;
    else high = middle;
  }
  return low;
}

function indexOfStep(line, step) {
  const index = firstFrom(line, step);
  return line.steps[index] === step ? index : -1;
}

function indicesIn(line, [from, to]) {
  return [firstFrom(line, from), firstFrom(line, Math.floor(to) + 1)];
}

// Of up to 200 finite values, evenly spread.
function roughMedian(values) {
  const skip = Math.ceil(values.length / 200);
  const some = [];
  for (let i = 0; i < values.length; i += skip) if (Number.isFinite(values[i])) some.push(values[i]);
  return Float64Array.from(some).sort()[(some.length - 1) >> 1];
}

function smallest(items, measure) {
  let [best, least] = [undefined, Infinity];
  for (const item of items) {
    const size = measure(item);
    if (size < least) [best, least] = [item, size];
  }
  return best;
}

const inFull = new Intl.NumberFormat("en-US").format;

function formatValue(value) {
  if (!Number.isFinite(value)) return Number.isNaN(value) ? "nan" : value > 0 ? "inf" : "-inf";
  if (Number.isInteger(value) && Math.abs(value) < 1e15) return inFull(value);
  const rounded = Number(value.toPrecision(6));
  return Math.abs(rounded) < 1e-4 || Math.abs(rounded) >= 1e6 ? rounded.toExponential() : `${rounded}`;
}

// Plotly reads tags and entities in its labels.
function plain(text) {
  return text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
}

// What a chart must say of its thinned lines, as entries of its legend.
function thinningLegend(lines) {
  const thinned = lines.filter((line) => line.stride > 1);
  if (!thinned.length) return [];
  const stride = Math.max(...thinned.map((line) => line.stride));
  const radius = Math.min(...thinned.map((line) => line.radius ?? 0));
  const whole = radius ? `${radius} steps of each finding` : `${stepsAround} steps of those that findings list`;
  const kept = `the lowest and highest of every ${inFull(stride)} values`;
  return [{ text: `Thinned to ${kept}; whole within ${whole}`, loud: true }];
}
