// The detail panel of one alert: reasons, recent values, the event and earlier alerts.

import {
  createAlertRow, createElement, createLink, formatGroup, formatTime, formatValue, getAlertTitle, renderFixedChart,
} from "./common.js";

const MAX_CATEGORY_COUNT = 6;
const MAX_FIELD_COUNT = 500;
const MAX_VALUE_LENGTH = 1000;

function flattenEvent(value, path = "") {
  const isObject = value !== null && typeof value === "object" && !Array.isArray(value);
  if (!isObject) return [[path, value]];
  return Object.entries(value).flatMap(([name, member]) => flattenEvent(member, path ? `${path}.${name}` : name));
}

function createEventList(alert) {
  const attributedFields = new Set(alert.reasons.map((reason) => reason.field));
  const fields = flattenEvent(alert.event);
  const cells = fields.slice(0, MAX_FIELD_COUNT).map(([name, value]) => {
    const text = formatValue(value);
    const shortText = text.length > MAX_VALUE_LENGTH ? `${text.slice(0, MAX_VALUE_LENGTH)}…` : text;
    return createElement(attributedFields.has(name) ? "div.attributed" : "div", createElement("dt", name), createElement("dd", shortText));
  });
  return createElement("dl", cells, fields.length > cells.length && createElement("dt", "and more fields"));
}

function createReasonRow(reason) {
  const bar = createElement("i");
  const percent = `${Math.round(100 * reason.share)}%`;
  bar.style.width = percent;
  return createElement("p.reason", createElement("span.share", createElement("i", bar), percent), createElement("bdi", reason.text));
}

function drawNumberHistory(chart, numbers, expected) {
  const x = numbers.map((_, index) => index + 1 - numbers.length);
  const present = numbers.filter(Number.isFinite).sort((a, b) => a - b);
  const isHeavyTailed = present[0] > 0 && present.at(-1) > 30 * present[present.length >> 1];
  const hovertemplate = "%{y:,}<extra></extra>";
  return renderFixedChart(chart, [
    { name: "recent", mode: "lines+markers", x: x.slice(0, -1), y: numbers.slice(0, -1), hovertemplate,
      line: { color: getColor("unflagged"), width: 1 }, marker: { size: 5 } },
    { name: "expected", mode: "lines", x: [x[0], 0], y: [expected, expected], hoverinfo: "skip",
      line: { color: getColor("text"), width: 1.3, dash: "dot" } },
    { name: "alert", mode: "markers", x: [0], y: numbers.slice(-1), marker: { ...createMarker("alert"), size: 10 }, hovertemplate },
  ], {
    xaxis: createAxis("", { showgrid: false, tickvals: [x[0], 0], ticktext: [`${-x[0]} earlier`, "alert"] }),
    yaxis: createAxis("", { automargin: true, nticks: 5, ...(isHeavyTailed && { type: "log", dtick: 1 }) }),
    margin: { l: 44, r: 16, t: 6, b: 24 },
  });
}

function drawCategoryCounts(chart, values) {
  const names = values.map(formatValue);
  const counts = new Map([[names.at(-1), 0]]);
  for (const name of names.slice(0, -1)) counts.set(name, (counts.get(name) ?? 0) + 1);
  const [alertEntry, ...otherEntries] = counts;
  const entries = [alertEntry, ...otherEntries.sort((a, b) => b[1] - a[1])].slice(0, MAX_CATEGORY_COUNT);
  const rows = entries.map((_, index) => index);
  const getColors = (otherColor) => rows.map((index) => getColor(index ? otherColor : "alert"));
  return renderFixedChart(chart, [
    { type: "bar", orientation: "h", y: rows, x: entries.map(([, count]) => count), width: 0.6, hoverinfo: "skip", cliponaxis: false,
      text: entries.map(([, count], index) => (index ? String(count) : `${count} before this alert`)), textposition: "outside",
      marker: { color: getColors("unflagged"), line: { width: 0 } }, textfont: { color: getColors("muted-text") } },
  ], {
    xaxis: createAxis("", { visible: false, range: [0, 1.5 * Math.max(...counts.values()) || 1] }),
    yaxis: createAxis("", { automargin: true, showgrid: false, range: [Math.max(rows.length, 4) - 0.5, -0.5], tickvals: rows,
      ticktext: entries.map(([name]) => escapeLabel(name.length > 20 ? `${name.slice(0, 19)}…` : name)) }),
    margin: { l: 44, r: 16, t: 6, b: 6 },
  });
}

// Returns the figure, and the function that draws its chart once it is in the document.
function createHistoryFigure(alert, field, values, role) {
  const reason = alert.reasons.find((candidate) => candidate.field === field);
  const numbers = values.map((value) => (typeof value === "number" ? value : parseFloat(value)));
  const isNumeric = role !== "category" && Number.isFinite(numbers.at(-1)) && (role === "number" || typeof values.at(-1) === "number");
  // A counter's `typical` is an increment, which is not on the scale of its values.
  const expected = isNumeric && role !== "counter" && typeof reason.typical === "number" ? reason.typical : null;
  const scope = alert.context.scope === "group" ? formatGroup(alert.group) : "the stream";
  const expectation = expected === null ? "" : `; dotted: expected ${formatCount(Number(expected.toPrecision(4)))}`;
  const chart = createElement("div.chart");
  const caption = createElement("figcaption", createElement("b", field), createElement("small", ` last ${values.length - 1} of ${scope}${expectation}`));
  return [createElement("figure", caption, chart), () => (isNumeric ? drawNumberHistory(chart, numbers, expected) : drawCategoryCounts(chart, values))];
}

// Removes the content, and the window listeners of its charts.
export function replaceDetail(panel, ...children) {
  for (const chart of panel.querySelectorAll(".js-plotly-plot")) Plotly.purge(chart);
  panel.replaceChildren(...children.flat().filter(Boolean));
  panel.ariaBusy = null;
}

export function renderAlertDetail(panel, alert, status) {
  const groupName = formatGroup(alert.group);
  const figures = Object.entries(alert.context?.values ?? {})
    .filter(([, values]) => values.length > 1 && values.some((value) => value !== null))
    .map(([field, values]) => createHistoryFigure(alert, field, values, status?.field_roles[field]));
  const facts = [formatTime(alert.received_time), `score ${alert.score.toFixed(3)}`, `p = ${alert.p_value.toPrecision(2)}`];
  if (alert.severity > 0) facts.push(`severity ${alert.severity.toFixed(1)}`);
  const incidentLink = alert.incident_key && createLink("a", `#review?${new URLSearchParams({ incident: alert.incident_key })}`, `incident ${alert.incident}`);
  const learningNote = status?.mode === "follow" ? "--labels and --event-id" : "--event-id";
  replaceDetail(
    panel,
    createElement("h2", createElement("bdi", getAlertTitle(alert))),
    createElement("p.note", facts.join(" · "), incidentLink && [" · ", incidentLink]),
    alert.reasons.length > 1 && [createElement("h3", "Reasons"), ...alert.reasons.map(createReasonRow)],
    figures.length && [createElement("h3", "Recent values"), createElement("div.grid", figures.map(([figure]) => figure))],
    createElement("h3", "Event"),
    createEventList(alert),
    createElement("h3", groupName ? `Earlier alerts of ${groupName}` : "Earlier alerts"),
    alert.earlier_alerts.length ? createElement("div.rows", alert.earlier_alerts.map(createAlertRow)) : createElement("p.note", "None."),
    status && !status.learns_labels && createElement("p.note", `Marks are stored. For the detector to learn from them, start the service with ${learningNote}.`),
  );
  for (const [, drawChart] of figures) drawChart();
}
