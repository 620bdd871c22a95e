// Creating elements. Children that are strings become text, so a name from the server is never markup.
const GOLDEN_ANGLE_DEGREES = 137.508; // keeps the hues of consecutive IDs far apart

export const $ = (selector) => document.querySelector(selector);

export function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

export function createSvg(tag, attributes = {}, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

export function createImage(base64Jpeg, alt = "") {
  return Object.assign(new Image(), { src: `data:image/jpeg;base64,${base64Jpeg}`, alt });
}

export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

// Marks the one of a switch's buttons whose data attribute `name` has `value`.
export function markPressed(container, name, value) {
  for (const button of container.children) button.ariaPressed = button.dataset[name] === String(value);
}

// Makes `container` hold an element for each item, in order. An element lives as long as its key, so that it keeps
// the focus and receives a click that spans an update.
export function syncChildren(container, items, getKey, create, update = () => {}) {
  const keys = items.map((item) => JSON.stringify(getKey(item)));
  const elements = new Map([...container.children].map((element) => [element.dataset.key, element]));
  const currentKeys = new Set(keys);
  for (const [key, element] of elements) if (!currentKeys.has(key)) element.remove();
  items.forEach((item, index) => {
    const element = elements.get(keys[index]) ?? create(item);
    element.dataset.key = keys[index];
    if (container.children[index] !== element) container.insertBefore(element, container.children[index] ?? null);
    update(element, item);
  });
}

export function getIdColour(id) {
  return `oklch(78% 0.16 ${(id * GOLDEN_ANGLE_DEGREES) % 360})`; // equal lightness keeps every label readable
}

// Stacks `series`, which are arrays of equal length, as bars. Returns the highest bar's value.
export function drawBars(svg, series, colours) {
  const sums = (series[0] ?? []).map(() => 0);
  const paths = series.map((values, seriesIndex) => {
    const bars = values.map((value, index) => {
      sums[index] += value;
      return value ? `M${index + 0.08} ${-sums[index]}h0.84v${value}h-0.84z` : "";
    });
    return createSvg("path", { d: bars.join(""), fill: colours[seriesIndex % colours.length] });
  });
  const maxSum = Math.max(0, ...sums);
  svg.setAttribute("viewBox", `0 ${-maxSum || -1} ${sums.length || 1} ${maxSum || 1}`);
  svg.replaceChildren(...paths);
  return maxSum;
}
