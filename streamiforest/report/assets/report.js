// Draws the charts from the page's data, which charts.py prepares.

const data = JSON.parse(document.getElementById("data").textContent);
const { points, fields } = data;
const VERTICAL_SYMBOLS = { above: "triangle-up", below: "triangle-down", missing: "x" };
const HORIZONTAL_SYMBOLS = { above: "triangle-right", below: "triangle-left", missing: "x" };

const findIndices = (predicate) => points.number.map((_, i) => i).filter(predicate);
const isAlert = (i) => points.kind[i] === "alert";
const isScored = (i) => points.score[i] !== null;

function formatValue(scale, i) {
  return scale.labels[i] || scale.ticks[Math.round(Math.abs(scale.positions[i]))][1];
}

function formatHoverText(i, scales) {
  return [
    [`event ${formatCount(points.number[i])}`, points.time[i]].filter(Boolean).join(" · "),
    ...scales.map((scale) => `${scale.name}: ${formatValue(scale, i)}`),
    isScored(i) ? `score ${points.score[i].toFixed(3)}` : "warming up",
    points.reason[i],
  ].filter(Boolean).map(escapeLabel).join("<br>");
}

function createScatterTrace(name, indices, x, y, scales, marker = createMarker(name)) {
  const getSymbol = (scale, i) => (scale.positions === x ? HORIZONTAL_SYMBOLS : VERTICAL_SYMBOLS)[scale.markers[i]];
  const findSymbol = (i) => scales.map((scale) => getSymbol(scale, i)).find(Boolean);
  const symbolStyle = indices.some(findSymbol) && {
    symbol: indices.map((i) => findSymbol(i) ?? "circle"),
    size: indices.map((i) => marker.size * (findSymbol(i) ? 1.5 : 1)),
  };
  return {
    name,
    type: "scatter",
    mode: "markers",
    x: indices.map((i) => x[i]),
    y: indices.map((i) => y[i]),
    customdata: indices.map((i) => points.number[i]),
    text: indices.map((i) => formatHoverText(i, scales)),
    hoverinfo: "text",
    marker: { line: { width: 0 }, ...marker, ...symbolStyle },
  };
}

function createFieldAxis(scale, title) {
  if (!scale.ticks) {
    const values = scale.positions.filter((position) => position !== null);
    const [low, high] = [Math.min(...values), Math.max(...values)];
    return createAxis(title, { automargin: Math.abs(high) > 20 * (high - low) });
  }
  return createAxis(title, {
    automargin: scale.is_category && (Boolean(title) || scale.ticks.some(([, label]) => !/^[ -~]{0,8}$/.test(label))),
    tickvals: scale.ticks.map(([position]) => position),
    ticktext: scale.ticks.map(([, label]) => escapeLabel(label)),
    ...(scale.is_category && { range: [scale.ticks.length - 0.4, -0.6] }),
  });
}

function createStreamAxis(title) {
  const [first, last] = [Math.min(...points.x), Math.max(...points.x)];
  const margin = (last - first) / 80 || 1;
  // Plotly takes a number on a date axis as local time, and text as it stands.
  const range = [first - margin, last + margin].map(toAxisValue);
  const type = data.has_times ? "date" : "linear";
  return createAxis(data.has_times ? "" : title, { type, range, showgrid: false, ticks: "outside", tickcolor: getColor("border") });
}

function toAxisValue(x) {
  return data.has_times ? new Date(x).toISOString().slice(0, -1) : x;
}

const xValues = points.x.map(toAxisValue);
// The incidents of different hosts or cards overlap, so each gets a horizontal bar instead of a band.
const createIncidentBands = () => (data.has_groups ? [] : data.incidents).map(([first, last]) => createBand(first, last, getColor("band")));
const createIncidentBars = () => (data.has_groups ? data.incidents : []).map(([first, last, name], rowIndex) => ({
  name: "incident",
  mode: "lines+markers",
  x: [first, last].map(toAxisValue),
  y: [-rowIndex, -rowIndex],
  yaxis: "y2",
  line: { color: getColor("other"), width: 3 },
  marker: { size: 4, symbol: "square" },
  text: escapeLabel(name),
  hoverinfo: "text",
}));

function createBand(first, last, fillcolor) {
  const [x0, x1] = [first, last].map(toAxisValue);
  return { type: "rect", layer: "below", x0, x1, yref: "paper", y0: 0, y1: 1, fillcolor, line: { color: fillcolor, width: 2 } };
}

function createWarmupShapes() {
  const [start, first] = [Math.min(...points.x), Math.min(...findIndices(isScored).map((i) => points.x[i]))];
  const share = (first - start) / (Math.max(...points.x) - start);
  const label = { text: "warm-up", textangle: share > 0.25 ? 0 : -90 };
  return share > 0.025 ? [{ ...createBand(start, first, getColor("background")), label }] : [];
}

async function drawChart(id, traces, layout) {
  const chart = await renderChart(id, traces, layout);
  chart.on("plotly_click", (click) => openRow(click.points[0].customdata));
  await new Promise((resolve) => setTimeout(resolve)); // Lets the browser paint between charts.
  return chart;
}

function openRow(number) {
  const row = document.getElementById(`event-${number}`);
  if (!row) return;
  for (let ancestor = row; ancestor; ancestor = ancestor.parentElement.closest("details")) ancestor.open = true;
  row.scrollIntoView({ block: "center" });
}

function drawScores() {
  const findKind = (kind) => findIndices((i) => isScored(i) && (points.kind[i] || "unflagged") === kind);
  const [unflagged, missed, alerts] = ["unflagged", "missed", "alert"].map(
    (kind) => createScatterTrace(kind, findKind(kind), xValues, points.score, []));
  const threshold = createThresholdTrace(data.threshold.map(([x]) => toAxisValue(x)), data.threshold.map(([, level]) => level));
  const incidents = createIncidentBars();
  const top = incidents.length ? 0.97 - 0.02 * incidents.length : 1;
  return drawChart("scores", [...incidents, unflagged, missed, alerts, threshold], {
    xaxis: createStreamAxis("event"),
    yaxis: createAxis("score", { domain: [0, top] }),
    yaxis2: { domain: [top, 1], range: [-incidents.length - 0.5, 0.6], visible: false, fixedrange: true },
    shapes: [...createWarmupShapes(), ...createIncidentBands()],
  });
}

function drawField(field, index) {
  const attributedIndices = new Set(field.attributed_indices);
  const getKind = (i) => (attributedIndices.has(i) ? "alert" : isAlert(i) ? "other" : "unflagged");
  const traces = ["unflagged", "other", "alert"].map((kind) =>
    createScatterTrace(kind, findIndices((i) => getKind(i) === kind), xValues, field.scale.positions, [field.scale]));
  return drawChart(`field-${index}`, traces, { xaxis: createStreamAxis(), yaxis: createFieldAxis(field.scale, ""), shapes: createIncidentBands() });
}

function drawHistogram({ centers, width, unflagged, flagged }) {
  const createBars = (name, counts, color, widthRatio) => ({
    name, type: "bar", x: centers, y: counts.map((count) => count || null), width: widthRatio * width,
    marker: { color, opacity: 0.85 },
    hovertemplate: `%{y:,} ${name} near %{x:.3f}<extra></extra>`,
  });
  const top = Math.log10(Math.max(...unflagged, ...flagged));
  return drawChart("histogram", [createBars("not flagged", unflagged, getColor("unflagged"), 0.9), createBars("flagged", flagged, getColor("alert"), 0.6)], {
    barmode: "overlay",
    xaxis: createAxis("score", { showgrid: false, range: [centers[0] - width - 0.01, centers.at(-1) + width + 0.01] }),
    yaxis: createAxis("events", { type: "log", dtick: top > 1.3 ? 1 : "D2", minorloglabels: "complete", range: [-0.3, top + 0.2] }),
  });
}

// Warm colors begin at the threshold, whatever range the scores have.
function createScoreColorScale() {
  const scores = points.score.filter((score) => score !== null);
  const levels = data.threshold.map(([, level]) => level).sort((a, b) => a - b);
  const threshold = levels[levels.length >> 1] ?? Math.max(...scores);
  const [cmin, cmax] = [Math.min(...scores, threshold - 0.02), Math.max(...scores, threshold + 0.02)];
  const thresholdFraction = (threshold - cmin) / (cmax - cmin);
  const colorscale = [
    [0, "#c9d7e8"],
    [0.7 * thresholdFraction, getColor("unflagged")],
    [thresholdFraction, getColor("other")],
    [thresholdFraction + 0.4 * (1 - thresholdFraction), getColor("alert")],
    [1, "#5c0a1c"],
  ];
  return { cmin, cmax, colorscale };
}

function drawScatter() {
  const scales = data.scatter.map((index) => fields[index].scale);
  const [x, y = points.score] = scales.map((scale) => scale.positions);
  const createLayer = (name, predicate, marker) => {
    const indices = findIndices((i) => isScored(i) && predicate(i)).sort((a, b) => points.score[a] - points.score[b]);
    return createScatterTrace(name, indices, x, y, scales, { ...marker, color: indices.map((i) => points.score[i]), coloraxis: "coloraxis" });
  };
  const [xaxis, yaxis = createAxis("score")] = scales.map((scale) => createFieldAxis(scale, scale.name));
  if (scales[0].is_category) xaxis.range.reverse();
  return drawChart("scatter", [
    createLayer("unflagged", (i) => !isAlert(i), { size: 4, opacity: 0.7 }),
    createLayer("alert", isAlert, { size: findIndices(isAlert).length > 300 ? 5 : 7, opacity: 0.9, line: { color: getColor("text"), width: 0.6 } }),
  ], {
    xaxis,
    yaxis,
    coloraxis: {
      ...createScoreColorScale(),
      colorbar: { title: { text: "score" }, thickness: 10, outlinewidth: 0, xpad: 4 },
    },
  });
}

function drawCurve({ recall, precision, base_rate: baseRate, rates }) {
  const hoverTemplate = "precision %{y:.3f}, recall %{x:.3f}<extra></extra>";
  let lastLabelled;
  const names = rates.map((rate) => {
    if (lastLabelled && Math.abs(rate.recall - lastLabelled.recall) < 0.11 && Math.abs(rate.precision - lastLabelled.precision) < 0.07) return "";
    lastLabelled = rate;
    return rate.name;
  });
  return drawChart("curve", [
    { mode: "lines+text", x: [0, 1], y: [baseRate, baseRate], text: ["chance"], textposition: "top right",
      line: { color: getColor("muted-text"), width: 1, dash: "dot" }, hoverinfo: "skip" },
    { mode: "lines", x: recall, y: precision, line: { color: getColor("unflagged"), width: 2, shape: "vh" },
      hovertemplate: hoverTemplate },
    { mode: "markers+text", x: rates.map((rate) => rate.recall), y: rates.map((rate) => rate.precision),
      text: names, hovertext: rates.map((rate) => rate.name), textposition: "top right", textfont: { color: getColor("text") },
      cliponaxis: false, marker: { color: getColor("alert"), size: 8 }, hovertemplate: `alert rate %{hovertext}: ${hoverTemplate}` },
  ], { xaxis: createAxis("recall", { range: [-0.01, 1.08] }), yaxis: createAxis("precision", { range: [0, 1.06] }) });
}

function linkZoom(charts) {
  for (const chart of charts) {
    chart.on("plotly_relayout", () => {
      const range = chart.layout.xaxis.range;
      for (const other of charts) {
        // Unlike `relayout`, `update` does not trigger this listener.
        if (String(other.layout.xaxis.range) !== String(range)) Plotly.update(other, {}, { "xaxis.range": [...range] });
      }
    });
  }
}

async function drawAllCharts() {
  const streamCharts = [await drawScores()];
  for (const [index, field] of fields.entries()) streamCharts.push(await drawField(field, index));
  linkZoom(streamCharts);
  await drawHistogram(data.histogram);
  if (data.scatter.length) await drawScatter();
  if (data.curve) await drawCurve(data.curve);
  document.body.dataset.drawn = "true";
}

drawAllCharts();
