// Draws the picture: a chart and a tree of the same items, and the details of the one that is chosen.
// Only what is in view becomes elements. Names reach the page as text nodes, and never as markup.
"use strict";

const COLOURS = {
  fp64: ["float64", "float64"],
  fp32: ["fp32", "Engine, float32"],
  fp16: ["fp16", "Engine, float16"],
  bf16: ["bf16", "Engine, bfloat16"],
  int8: ["int8", "Engine, int8"],
  fp8: ["fp8", "Engine, fp8"],
  engine: ["engine", "Engine"],
  other: ["other", "Engine, other types"],
  pytorch: ["PyTorch", "PyTorch"],
  mixed: ["both", "PyTorch and engines"],
  blocker: ["blocker", "Blocker"],
  unconverted: ["", "Not converted"],
};
const OUTSIDE = ["pytorch", "unconverted", "blocker"];
const LEVELS = 6, ROW_HEIGHT = 30, MARKED_WIDTH = 160, MOST_FOUND = 200, MOST_LINES = 6;
const THREE_DIGITS = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });

const $ = (id) => document.getElementById(id);
const pictures = JSON.parse($("pictures").textContent);
const isFile = document.querySelector("main.status-file") !== null;
const isFailed = document.querySelector("main.status-failed") !== null;
let picture, measure, zoomed, chosen, rows;

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children.filter(Boolean));
  return made;
}

function coloured(made, colour) {
  made.dataset.colour = colour;
  return made;
}

function button(text, action) {
  return Object.assign(element("button", "", text), { onclick: action });
}

function* walk(item) {
  const pending = [item];
  while (pending.length) {
    const next = pending.pop();
    yield next;
    for (let index = next.children.length - 1; index >= 0; index--) pending.push(next.children[index]);
  }
}

function lineage(item) {
  return item.parent ? [...lineage(item.parent), item] : [item];
}

function pathOf(item) {
  const names = lineage(item).slice(1).filter((each) => !each.isRange && !each.isNode).map((each) => each.name);
  const path = names.join(".").replaceAll(".[", "[");
  return item.isNode || item.isRange ? item.name + (path && ` in ${path}`) : path || item.name;
}

function link(item, parent) {
  Object.assign(item, { parent, children: item.children ?? [], facts: item.facts ?? [], problems: item.problems ?? [] });
  item.children.forEach((child) => link(child, item));
  item.hasProblem = item.problems.length > 0 || item.children.some((child) => child.hasProblem);
}

// Gives each item its size with its children's, how that divides among the colours, and the colour that it shows.
function total(item) {
  const own = item.sizes?.[measure.key] ?? 0;
  item.mix = item.colour && (own || !item.children.length) ? { [item.colour]: own } : {};
  item.size = own;
  for (const child of item.children) {
    total(child);
    item.size += child.size;
    for (const [colour, size] of Object.entries(child.mix)) item.mix[colour] = (item.mix[colour] ?? 0) + size;
  }
  const weight = (colour) => item.mix[colour] + (colour === "other" ? -1e-30 : 0);
  const largest = Object.keys(item.mix).sort((a, b) => weight(b) - weight(a))[0];
  item.shown = OUTSIDE.includes(item.colour) ? item.colour : largest ?? item.colour ?? "other";
  if (item.shown === "pytorch" && Object.keys(item.mix).some((colour) => !OUTSIDE.includes(colour))) item.shown = "mixed";
}

function colourName(colour) {
  return isFile ? COLOURS[colour][1].replace("Engine, ", "") : COLOURS[colour][1];
}

function share(size) {
  const percent = (100 * size) / (picture.root.size || 1);
  return !size ? "" : percent < 0.1 ? "<0.1%" : `${percent.toFixed(percent < 10 ? 1 : 0)}%`;
}

function amount(size) {
  if (measure.unit === "share") return share(size) || "none";
  const power = measure.unit === "ms" || size < 1e4 ? 0 : Math.min(4, Math.floor(Math.log10(size) / 3));
  const unit = measure.unit === "ms" ? " ms" : ["", " k", " M", " G", " T"][power];
  const text = power || unit ? THREE_DIGITS.format(size / 1000 ** power) + unit : size.toLocaleString("en");
  return size ? `${text} (${share(size)})` : "none";
}

function mark(item) {
  return item.colour === "blocker" ? "✕" : "!";
}

// The name, and then as many of the precision, the share and the class as fit.
function label(item, width) {
  const name = [item.problems.length && mark(item), (width > 34 || width > 2 + 8.5 * item.name.length) && item.name].filter(Boolean).join(" ");
  const notes = [item.shown !== "mixed" && COLOURS[item.shown][0], share(item.size), item.kind].filter(Boolean);
  while (notes.length && 24 + 7.2 * (name + notes.join(" · ")).length > width) notes.pop();
  return element("span", "", element("b", "", name), notes.join(" · "));
}

function stacked(className, item, whole) {
  const bar = element("span", className);
  for (const [colour, size] of Object.entries(item.mix)) {
    if (size) bar.appendChild(coloured(element("i"), colour)).style.width = `${(100 * size) / whole}%`;
  }
  return bar;
}

function drawChart() {
  const cells = [];
  let deepest = 0;
  function place(item, left, width, level) {
    const isNarrow = width <= 34, cell = coloured(element("div", `cell${isNarrow ? " narrow" : ""}`), item.shown);
    cell.append(label(item, width));
    if (Object.values(item.mix).filter(Boolean).length > 1) cell.append(stacked("mix", item, item.size));
    cell.style.cssText = `left:${left}px;width:${Math.max(1, width - (width > 6 ? 2 : 0.5))}px;top:${level * ROW_HEIGHT}px`;
    cell.title = `${pathOf(item)}\n${colourName(item.shown)}\n${measure.title}: ${amount(item.size)}`;
    cell.onclick = () => choose(item, true);
    cell.ondblclick = () => zoom(item === zoomed ? item.parent ?? item : item);
    cells.push(Object.assign(cell, { item }));
    deepest = Math.max(deepest, level);
    const isOneLayer = level > 0 && !item.hasProblem && item.children.some((child) => child.isNode && child.size === item.size);
    if (level + 1 === LEVELS || isOneLayer) return;
    // A blocker often does no work, so each is given a width of its own.
    const marked = item.children.filter((child) => child.hasProblem).length;
    const reserved = Math.min(MARKED_WIDTH, Math.max(width / 4, Math.min(0.7 * width, MARKED_WIDTH)) / (marked || 1));
    for (const child of item.children) {
      const part = item.size ? child.size / item.size : 1 / item.children.length;
      const childWidth = (width - marked * reserved) * part + (child.hasProblem ? reserved : 0);
      if (childWidth >= 3) place(child, left, childWidth, level + 1);
      left += childWidth;
    }
  }
  place(zoomed, 0, $("chart").clientWidth + 2, 0);
  $("chart").style.height = `${(deepest + 1) * ROW_HEIGHT}px`;
  $("chart").replaceChildren(...cells);
  $("trail").replaceChildren(...lineage(zoomed).map((item) => button(item.name, () => zoom(item))));
  highlight();
}

function row(item, level, name) {
  const bar = stacked("bar", item, picture.root.size);
  const fold = element("span", "fold"), tag = COLOURS[item.shown][0];
  const kind = item.kind && element("span", "faint", item.kind);
  const made = element(
    "div", "row", fold,
    element("span", "name", item.hasProblem && element("span", "mark", mark(item)), element("span", "mono", name ?? item.name), kind),
    tag && coloured(element("span", "tag", tag), item.shown), bar, element("span", "amount", share(item.size)),
  );
  made.style.paddingLeft = `${4 + 14 * level}px`;
  made.setAttribute("role", "treeitem");
  made.setAttribute("aria-level", level + 1);
  const folds = name === undefined && item.children.length > 0;
  if (folds) made.setAttribute("aria-expanded", Boolean(item.isOpen));
  made.onclick = (event) => {
    if (folds) item.isOpen = event.target === fold || item === chosen ? !item.isOpen : true;
    choose(item);
  };
  return Object.assign(made, { item, id: `row-${rows.length}` });
}

function drawTree() {
  const query = $("search").value.trim().toLowerCase();
  let more = "";
  rows = [];
  if (query) {
    const found = [...walk(picture.root)].filter((item) => `${pathOf(item)} ${item.kind ?? ""}`.toLowerCase().includes(query));
    found.slice(0, MOST_FOUND).forEach((item) => rows.push(row(item, 0, pathOf(item))));
    more = !found.length ? "Nothing has that name." : found.length > MOST_FOUND ? `And ${found.length - MOST_FOUND} more.` : "";
  } else {
    (function add(item, level) {
      rows.push(row(item, level));
      if (item.isOpen) item.children.forEach((child) => add(child, level + 1));
    })(picture.root, 0);
  }
  $("tree").replaceChildren(...rows, more && element("p", "faint", more));
}

function highlight() {
  for (const cell of $("chart").children) cell.classList.toggle("chosen", cell.item === chosen);
  for (const each of rows ?? []) each.setAttribute("aria-selected", each.item === chosen);
}

function source({ location, code }) {
  return element("pre", "", element("span", "faint", location), code && `\n${code}`);
}

function drawDetails() {
  const list = element("dl", "facts"), inside = [...walk(chosen)];
  function fact(title, lines, className = "") {
    const shown = lines.slice(0, MOST_LINES + 1).map((line) => (typeof line === "string" ? element("p", className, line) : line));
    if (lines.length > shown.length) shown.push(element("p", "faint", `and ${lines.length - shown.length} more`));
    if (lines.length) list.append(element("dt", "", title), element("dd", "", ...shown));
  }
  const colours = Object.keys(chosen.mix).filter((colour) => chosen.mix[colour] || colour === "pytorch");
  if (!isFailed) fact(isFile ? "Type" : "Runs in", (colours.length ? colours : [chosen.shown]).map(colourName));
  if (chosen.size) fact(measure.title, [amount(chosen.size)]);
  const gathered = ["Rewrites", "Kept in float32"];
  for (const [title, lines] of chosen.facts) {
    if (!gathered.includes(title)) fact(title, lines, /puts|node/.test(title) ? "mono" : "");
  }
  for (const title of gathered) {
    fact(title, [...new Set(inside.flatMap((item) => item.facts.find(([name]) => name === title)?.[1] ?? []))]);
  }
  // A submodule shows the lines of its own nodes, and the lines that call the layers directly inside it.
  const isLayer = (item) => item.children.every((each) => each.isNode);
  const near = [chosen, ...chosen.children.flatMap((child) => (isLayer(child) ? [child, ...child.children] : []))];
  fact("Source", [...new Map(near.filter((item) => item.location).map((item) => [item.location, item])).values()].map(source));
  const problems = inside.flatMap((item) => item.problems).slice(0, MOST_LINES).map((problem) =>
    element(
      "div", "problem", element("p", "", !chosen.problems.includes(problem) && element("b", "", problem.title), problem.reason),
      problem.location && source(problem),
      problem.remedy && element("p", "", element("b", "", "Remedy"), problem.remedy),
    ));
  const canZoom = chosen.children.length > 0 && chosen !== zoomed;
  $("details").replaceChildren(
    canZoom ? button("Zoom in", () => zoom(chosen)) : "", element("h3", "mono", pathOf(chosen)),
    element("p", "faint", chosen.kind ?? ""), ...problems, list,
  );
}

function choose(item, reveals = false) {
  chosen = item;
  if (reveals) lineage(item).slice(0, -1).forEach((each) => (each.isOpen = true));
  drawTree();
  highlight();
  drawDetails();
  const current = rows.find((each) => each.item === item), tree = $("tree");
  if (!current) return;
  tree.setAttribute("aria-activedescendant", current.id);
  const isHidden = current.offsetTop < tree.scrollTop || current.offsetTop + current.offsetHeight > tree.scrollTop + tree.clientHeight;
  if (isHidden) tree.scrollTop = current.offsetTop - tree.clientHeight / 2;
}

function zoom(item) {
  zoomed = item.children.length ? item : item.parent ?? item;
  drawChart();
  drawDetails();
}

function useMeasure(wanted) {
  measure = wanted;
  total(picture.root);
  $("measures").replaceChildren(...picture.measures.map((each) => {
    const made = button(each.title, () => useMeasure(each));
    made.setAttribute("aria-pressed", each === measure);
    return made;
  }));
  $("caption").textContent = `Width shows ${measure.title.replace(/^[A-Z](?=[a-z])/, (first) => first.toLowerCase())}. ${measure.note}${picture.root.hasProblem ? " What is marked is drawn wider." : ""} Click for details, and double-click to zoom.`;
  const used = new Set([...walk(picture.root)].map((item) => item.shown));
  const entry = (colour) => element("li", "", coloured(element("i"), colour), colourName(colour));
  $("legend").replaceChildren(...Object.keys(COLOURS).filter((colour) => used.has(colour)).map(entry));
  drawChart();
  choose(chosen, true);
}

function show(wanted) {
  picture = wanted;
  link(picture.root, null);
  zoomed = picture.root;
  chosen = [...walk(picture.root)].find((item) => item.problems.length) ?? picture.root;
  for (let item = picture.root; item; item = item.children.length === 1 && item.children[0]) item.isOpen = true;
  useMeasure(picture.measures[0]);
}

function onKey(event) {
  const index = rows.findIndex((each) => each.item === chosen);
  const moves = {
    ArrowDown: () => rows[index + 1]?.item,
    ArrowUp: () => rows[index - 1]?.item,
    ArrowRight: () => (chosen.isOpen ? chosen.children[0] : Object.assign(chosen, { isOpen: true })),
    ArrowLeft: () => (chosen.isOpen && chosen.children.length ? Object.assign(chosen, { isOpen: false }) : chosen.parent),
    Enter: () => zoom(chosen),
  };
  if (!moves[event.key]) return;
  event.preventDefault();
  choose(moves[event.key]() ?? chosen);
}

if (pictures.length) {
  $("call").append(...pictures.map((each) => element("option", "", each.title)));
  $("call").hidden = pictures.length === 1;
  $("call").onchange = () => show(pictures[$("call").selectedIndex]);
  $("search").oninput = () => choose(chosen, true);
  $("tree").onkeydown = onKey;
  show(pictures[0]);
  addEventListener("resize", drawChart);
}
