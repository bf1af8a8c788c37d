// The live view: tiles, scores, throughput, open incidents and the latest alerts.

import {
  createAlertRow, createElement, createLink, createPagedBadge, createRowTitle, formatGroup, formatQuantity, formatRate,
  formatTime, getElement, renderFixedChart, requestJson, updateChildren,
} from "./common.js";

const ROW_COUNT = 6;
const SPAN_NAMES = { "5m": "5 minutes", "1h": "hour", "24h": "24 hours" };
const RATE_WINDOW_BUCKETS = 5;

let span = "5m";

const sumValues = (buckets, name) => buckets.reduce((total, bucket) => total + bucket[name], 0);
const formatThroughput = (rate) => formatCount(rate >= 10 ? Math.round(rate) : Number(rate.toPrecision(2)));

// Plotly shows text on a date axis as it is, so this gives local time.
function toAxisTime(seconds) {
  const date = new Date(1000 * seconds);
  return new Date(date - 60_000 * date.getTimezoneOffset()).toISOString().slice(0, -1);
}

const createTile = (value, name, detail) =>
  createElement("div.tile", createElement("b", value), createElement("span", name), createElement("small", detail));

function createTiles(status, activity) {
  const { stored, settings } = status;
  const recentBuckets = activity.buckets.slice(-RATE_WINDOW_BUCKETS);
  const eventRate = sumValues(recentBuckets, "event_count") / Math.max(sumValues(recentBuckets, "seconds"), 1);
  const markedCount = stored.true_alerts + stored.false_alerts;
  const precision = markedCount ? `${formatCount(stored.true_alerts)} of ${formatCount(markedCount)} marked were true` : "none marked yet";
  const target = settings.threshold === null ? `for an alert rate of ${formatRate(settings.alert_rate)}` : "fixed in the settings";
  const isScoring = status.mode !== "follow";
  return [
    isScoring && createTile(formatThroughput(eventRate), "events a second", `${formatCount(status.event_count)} scored in all`),
    createTile(formatCount(sumValues(activity.buckets, "alert_count")), "alerts", `in the last ${SPAN_NAMES[span]}`),
    isScoring && createTile(formatCount(stored.open_incidents), "open incidents", `${formatCount(stored.open_paged_incidents)} paged`),
    createTile(formatCount(stored.unlabelled_alerts), "to review", precision),
    isScoring && createTile(status.threshold?.toFixed(3) ?? "–", "threshold", target),
  ].filter(Boolean);
}

async function drawCharts(status, activity) {
  const { buckets, time } = activity;
  const getTimes = (items) => items.map((bucket) => toAxisTime(Math.min(bucket.start_time + activity.bucket_seconds / 2, time)));
  const scored = buckets.filter((bucket) => bucket.unflagged_count);
  const alerts = buckets.filter((bucket) => bucket.alert_count);
  // Until the span has filled, the axis covers what there is, and at least a minute.
  const startTime = Math.min(buckets[0].start_time, time - 60);
  const range = [startTime, time + (time - startTime) / 100].map(toAxisTime);
  const createTimeAxis = (overrides) => createAxis("", { type: "date", range, showgrid: false, tickformat: time - startTime > 600 ? "%H:%M" : "%H:%M:%S", tickangle: 0, nticks: innerWidth < 760 ? 4 : 10, ...overrides });
  const color = getColor("unflagged");
  const scoreChart = getElement("score-chart");
  const isFirstDraw = !scoreChart.data;
  await renderFixedChart(scoreChart, [
    { name: "mean", mode: "lines", x: getTimes(scored), y: scored.map((bucket) => bucket.unflagged_score_sum / bucket.unflagged_count),
      line: { color, width: 2 }, hovertemplate: "mean score %{y:.3f}<extra></extra>" },
    { name: "highest", mode: "lines", x: getTimes(scored), y: scored.map((bucket) => bucket.max_unflagged_score),
      line: { color, width: 0.5 }, fill: "tonexty", fillcolor: `${color}40`, hovertemplate: "highest unflagged score %{y:.3f}<extra></extra>" },
    createThresholdTrace(getTimes(buckets), buckets.map((bucket) => bucket.threshold)),
    { name: "alert", mode: "markers", x: getTimes(alerts), y: alerts.map((bucket) => bucket.max_alert_score),
      customdata: alerts.map((bucket) => bucket.max_alert_id), text: alerts.map((bucket) => formatQuantity(bucket.alert_count, "alert")),
      marker: { ...createMarker("alert"), size: 8 }, hovertemplate: "%{text} at %{x}, highest score %{y:.3f}<extra></extra>" },
  ], {
    xaxis: createTimeAxis({ showticklabels: false }),
    yaxis: createAxis("", scored.length ? {} : { range: [0, 1.05] }),
    margin: { l: 44, r: 8, t: 6, b: 8 },
  });
  if (isFirstDraw) scoreChart.on("plotly_click", ({ points }) => points[0].customdata && (location.hash = `review?alert=${points[0].customdata}`));

  const isFollowing = status.mode === "follow";
  const rates = buckets.map((bucket) => (isFollowing ? bucket.alert_count : bucket.event_count) / Math.max(bucket.seconds, 1));
  getElement("throughput-title").textContent = isFollowing ? "Alerts a second" : "Events a second";
  await renderFixedChart("throughput-chart", [
    { type: "bar", x: getTimes(buckets), y: rates, width: 800 * activity.bucket_seconds, marker: { color, opacity: 0.8, line: { width: 0 } },
      hovertemplate: "%{y:,.3~r} a second at %{x}<extra></extra>" },
  ], {
    xaxis: createTimeAxis(),
    yaxis: createAxis("", { range: [0, 1.1 * Math.max(...rates) || 1], nticks: 4 }),
    margin: { l: 44, r: 8, t: 6, b: 24 },
  });
}

function createIncidentRow(incident) {
  const details = [formatGroup(incident.group), `since ${formatTime(incident.start_time)}`];
  return createLink(
    "a.row",
    `#review?${new URLSearchParams({ incident: incident.key })}`,
    createRowTitle(incident.reason || "Anomalous event"),
    createElement("b", formatQuantity(incident.alert_count, "alert")),
    createElement("small", details.filter(Boolean).join(" · ")),
    incident.peak_severity > 0 && createPagedBadge(`severity ${incident.peak_severity.toFixed(1)}`),
  );
}

// The example has the fields that the settings name, so that the service accepts it.
function formatExampleCommand({ event_id, time, entities, by }) {
  const names = [...entities, by ?? []].flat().map((name) => [name, "a-1"]);
  const fields = [[event_id, "event-1"], [time, new Date().toISOString()], ...names, ["amount", 42.5]];
  const body = JSON.stringify(Object.fromEntries(fields.filter(([name]) => name)));
  return `curl ${location.origin}${location.pathname}v1/events --json '${body.replaceAll("'", "\\u0027")}'`;
}

function renderRows(id, rows, emptyText) {
  updateChildren(getElement(id), rows.length ? rows : [createElement("p.empty", emptyText)]);
}

export async function refreshView(status) {
  const isFollowing = status.mode === "follow";
  const [activity, recent, paged, { alerts }] = await Promise.all([
    requestJson("v1/activity", { query: { span } }),
    requestJson("v1/incidents", { query: { state: "open", limit: ROW_COUNT } }),
    requestJson("v1/incidents", { query: { state: "open", limit: 200, pages_only: true } }),
    requestJson("v1/alerts", { query: { limit: ROW_COUNT } }),
  ]);
  if (getElement("live").hidden) return;
  getElement("welcome").hidden = isFollowing || status.state !== "waiting" || status.event_count > 0;
  // Set once: polling would clear the selection of a user who is copying it.
  getElement("example-command").textContent ||= formatExampleCommand(status.settings);
  if (!getElement("welcome").hidden) return;
  updateChildren(getElement("tiles"), createTiles(status, activity));
  // A Kafka topic has no incident ends, so there the list is by recency alone.
  const incidents = isFollowing ? recent.incidents
    : [...paged.incidents.sort((a, b) => b.peak_severity - a.peak_severity), ...recent.incidents.filter((incident) => !incident.peak_severity)];
  getElement("incidents-title").textContent = isFollowing ? "Recent incidents" : "Open incidents, most severe first";
  renderRows("incidents", incidents.slice(0, ROW_COUNT).map(createIncidentRow), "No incident is open.");
  renderRows("latest-alerts", alerts.map(createAlertRow), "No alerts yet.");
  await drawCharts(status, activity);
}

getElement("span").onclick = ({ target }) => {
  span = target.dataset.span ?? span;
  for (const button of getElement("span").children) button.ariaPressed = button.dataset.span === span;
  dispatchEvent(new Event("refresh"));
};
