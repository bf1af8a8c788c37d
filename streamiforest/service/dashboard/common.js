// Requests, DOM construction and formatting. Event text enters the page only as text nodes.

const REQUEST_TIMEOUT_MS = 15_000;

export const getElement = (id) => document.getElementById(id);

// Integers beyond 2^53, such as ids, keep their digits.
const reviveValue = (key, value, context) =>
  Number.isInteger(value) && !Number.isSafeInteger(value) ? (context?.source ?? value) : value;

// Rejects with an Error whose `status` is undefined if the service did not answer.
export async function requestJson(path, { method = "GET", query = {}, body } = {}) {
  const url = new URL(path, location.origin + location.pathname);
  for (const [name, value] of Object.entries(query)) if (value) url.searchParams.set(name, value);
  let response, content;
  try {
    response = await fetch(url, { method, body: JSON.stringify(body), signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS) });
    content = JSON.parse(await response.text(), reviveValue);
  } catch {
    throw new Error("The service does not answer");
  }
  if (!response.ok) throw Object.assign(new Error(content.error), { status: response.status });
  return content;
}

// `selector` is a tag name and its classes, such as "span.label.true". False children are skipped.
export function createElement(selector, ...children) {
  const [tag, ...classNames] = selector.split(".");
  const element = document.createElement(tag);
  if (classNames.length) element.className = classNames.join(" ");
  element.append(...children.flat().filter((child) => child || child === 0));
  return element;
}

export const createLink = (selector, href, ...children) => Object.assign(createElement(selector, ...children), { href });
export const createButton = (text, onclick) => Object.assign(createElement("button", text), { onclick });

// Replaces only the children that differ, so that polling keeps the focus and the text selection.
export function updateChildren(parent, children) {
  const focusedHref = parent.contains(document.activeElement) && document.activeElement.href;
  children.forEach((child, index) => {
    const previous = parent.children[index];
    if (!previous) parent.append(child);
    else if (!previous.isEqualNode(child)) previous.replaceWith(child);
  });
  while (parent.children.length > children.length) parent.lastElementChild.remove();
  if (focusedHref) [...parent.querySelectorAll("a")].find((link) => link.href === focusedHref)?.focus({ preventScroll: true });
}

let toastTimer;
export function showToast(text, isError = false) {
  const toast = Object.assign(getElement("toast"), { textContent: text, hidden: false, className: isError ? "error" : "" });
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => (toast.hidden = true), isError ? 8000 : 2500);
}

export function debounce(callback, delayMs) {
  let timer;
  return () => {
    clearTimeout(timer);
    timer = setTimeout(callback, delayMs);
  };
}

export function formatTime(seconds) {
  const date = new Date(1000 * seconds);
  const isToday = date.toDateString() === new Date().toDateString();
  const day = isToday ? "" : `${date.toLocaleDateString(undefined, { month: "short", day: "numeric" })} `;
  return day + date.toLocaleTimeString("en-GB");
}

export function formatDuration(seconds) {
  const [unit, size] = [["days", 86_400], ["hours", 3600], ["minutes", 60]].find(([, size]) => seconds >= 2 * size) ?? ["s", 1];
  return `${Math.round(seconds / size)} ${unit}`;
}

export const formatQuantity = (count, noun) => `${formatCount(count)} ${noun}${count === 1 ? "" : "s"}`;
export const formatPercent = (share) => `${Number((100 * share).toPrecision(10))}%`;
export const formatRate = (rate) => (typeof rate === "number" ? formatPercent(rate) : (rate ?? ""));
export const formatValue = (value) => (value === null ? "(missing)" : typeof value === "object" ? JSON.stringify(value) : String(value));
// A value such as 845 needs its field's name, and one such as "card-12" does not.
const formatNamedValue = (name, value) => (value.toLowerCase().includes(name.toLowerCase()) ? value : `${name} ${value}`);
export const formatGroup = (group) => Object.entries(group).map(([name, value]) => formatNamedValue(name, value)).join(", ");
export const getAlertTitle = (alert) => alert.reasons[0]?.text ?? "Anomalous event";

// Rows truncate their text, so the tooltip has all of it.
export const createRowTitle = (text) => Object.assign(createElement("bdi", text), { title: text });
export const createPagedBadge = (text) =>
  Object.assign(createElement("span.label.page", text), { title: "Severe enough to notify someone. Most alerts are not." });

export function createAlertRow(alert) {
  const isMarked = alert.label !== null;
  const badge = isMarked
    ? createElement(alert.label ? "span.label.true" : "span.label", alert.label ? "true alert" : "false alert")
    : alert.severity > 0 && createPagedBadge("paged");
  const details = [formatTime(alert.received_time), formatGroup(alert.group), alert.event_id && `id ${alert.event_id}`];
  return createLink(
    isMarked ? "a.row.marked" : "a.row",
    `#review?alert=${alert.id}`,
    createRowTitle(getAlertTitle(alert)),
    Object.assign(createElement("b", alert.score.toFixed(3)), { title: "Score, from 0 to 1" }),
    createElement("small", details.filter(Boolean).join(" · ")),
    badge,
  );
}

// Dashboard charts update while they are open, so they have no zoom and no toolbar.
export function renderFixedChart(target, traces, layout) {
  return renderChart(target, traces, { dragmode: false, ...layout }, { displayModeBar: false, doubleClick: false });
}
