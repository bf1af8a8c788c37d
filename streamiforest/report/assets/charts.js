"use strict";
// Chart helpers that the report and the dashboard share. They need Plotly and theme.css.

const getColor = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`).trim();
const formatCount = new Intl.NumberFormat("en").format;

// Plotly parses some HTML in every label, so all event text must pass through this function.
const escapeLabel = (text) => text.replace(/[&<>]/g, (character) => `&#${character.charCodeAt(0)};`);

function createMarker(kind) {
  return {
    unflagged: { color: getColor("unflagged"), size: 3.5, opacity: 0.55 },
    missed: { color: "rgba(0,0,0,0)", size: 5, line: { color: getColor("missed"), width: 1 } },
    other: { color: getColor("other"), size: 3.5, opacity: 0.7 },
    alert: { color: getColor("alert"), size: 5.5, opacity: 0.85 },
  }[kind];
}

function createThresholdTrace(x, y) {
  return { name: "threshold", mode: "lines", x, y, line: { color: getColor("text"), width: 1.3, shape: "hv" }, hoverinfo: "skip" };
}

function createAxis(title, overrides) {
  return {
    title: title ? { text: escapeLabel(title), standoff: 6, font: { size: title.length > 32 ? 9.5 : 13 } } : undefined,
    gridcolor: getColor("border"),
    zeroline: false,
    ticklabelstandoff: 4,
    exponentformat: "SI",
    ...overrides,
  };
}

// `automargin` draws every point twice, so only axes that may have long labels use it.
function computeMargins({ xaxis, yaxis, yaxis2, coloraxis }) {
  const l = yaxis.title ? (coloraxis ? 76 : 60) : 68;
  const t = yaxis2 ? 26 : 10; // Keeps the toolbar clear of the incident bars.
  return { l, r: coloraxis ? 70 : 16, t, b: xaxis.title ? 54 : xaxis.type === "date" ? 46 : 32 };
}

// Draws the chart, or updates it in place.
function renderChart(target, traces, layout, config) {
  return Plotly.react(target, traces, {
    font: { family: getComputedStyle(document.body).fontFamily, size: 11.5, color: getColor("muted-text") },
    paper_bgcolor: getColor("surface"),
    plot_bgcolor: getColor("surface"),
    margin: computeMargins(layout),
    showlegend: false,
    hovermode: "closest",
    hoverlabel: { bgcolor: getColor("surface"), bordercolor: getColor("muted-text"), font: { color: getColor("text") }, align: "left" },
    // On a touch screen, dragging has to scroll the page.
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom",
    ...layout,
  }, {
    responsive: true,
    displaylogo: false,
    showTips: false,
    doubleClick: "reset",
    // Listed explicitly, because Plotly's default set has a button that uploads the chart.
    modeBarButtons: [["toImage", "zoom2d", "pan2d", "resetScale2d"]],
    ...config,
  });
}
