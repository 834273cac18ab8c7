// Builds elements. A string child becomes a text node, so nothing from the module is ever parsed as markup.

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else element.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) {
    if (child !== null && child !== false) element.append(child);
  }
  return element;
}

const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

function scaled(value, units) {
  let unit = 0;
  for (; value >= 999.5 && unit < units.length - 1; unit++) value /= 1000;
  return `${Number(value.toPrecision(3))} ${units[unit]}`;
}

const PREFIXES = ["", "k", "M", "G", "T", "P", "E"];
const bytes = (count) => scaled(count, PREFIXES.map((prefix) => `${prefix}B`));
const flops = (count) => scaled(count, PREFIXES.map((prefix) => `${prefix}FLOP`));
const seconds = (time) => scaled(time * 1e9, ["ns", "us", "ms", "s"]);
const integer = (count) => count.toLocaleString("en");
const shortened = (text, length) => (text.length > length ? `${text.slice(0, length - 1)}\u2026` : text);
