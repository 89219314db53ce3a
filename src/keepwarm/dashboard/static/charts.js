// Each chart is a function from the server's series to Plotly's traces and layout.
let library;

// It is large, so the figures and tables do not wait for it.
function plotly() {
  library ??= new Promise((onload, onerror) => {
    document.head.append(Object.assign(document.createElement("script"), { src: "plotly.js", onload, onerror }));
  }).catch((error) => {
    library = null;
    throw error;
  });
  return library;
}

const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);
const tips = (hovertext) => ({ hovertext, hoverinfo: "text" });

const time = (name) => Date.parse(`${name.length > 10 ? name.replace(" ", "T") : `${name}T00:00`}Z`);

function timeAxis({ at, seconds, packed }, width) {
  if (packed) return { type: "category", dtick: Math.ceil(at.length / Math.max(2, width / (12 * at[0].length))) };
  const [first, last, step] = [time(at[0]), time(at.at(-1)), seconds * 1000];
  const steps = (last - first) / step + 1;
  const margin = step * Math.max(0.7, (7 - steps) / 2, steps / 40);
  const every = Math.ceil((steps + 2 * margin / step) / Math.max(2, width / 90));
  return {
    type: "date",
    range: [first - margin, last + margin].map((ms) => new Date(ms).toISOString().slice(0, -1)),
    tick0: at[0],
    dtick: step * every,
    tickformat: seconds < 86_400 ? "%H:%M\n%b %-d" : "%b %-d\n%Y",
  };
}

const CHARTS = {
  cost(series, width) {
    const thickness = 0.28 * (series.packed ? 1 : series.seconds * 1000);
    const most = Math.max(...series.paid, ...series.baseline, ...series.uncached);
    const tickformat = most >= 10 ? "$,.0f" : most >= 0.1 ? "$.2f" : "$~r";
    const bar = (y, name, side) => ({
      type: "bar", x: series.at, y, width: thickness, offset: thickness * side,
      marker: { color: colour(name), line: { color: colour(name), width: 1 } }, ...tips(series.tips),
    });
    return [
      [bar(series.paid, "read", -1.5), bar(series.baseline, "written", -0.5), bar(series.uncached, "uncached", 0.5)],
      { barmode: "overlay", xaxis: timeAxis(series, width), yaxis: { tickformat } },
    ];
  },

  hitRate(series, width) {
    // The line breaks where there were no calls, and so no rate.
    const points = series.at.flatMap((at, n) => {
      const follows = n === 0 || time(at) - time(series.at[n - 1]) === series.seconds * 1000;
      return [...(follows ? [] : [[at, null, ""]]), [at, series.hit_rate[n], series.tips[n]]];
    });
    const [x, y, texts] = [0, 1, 2].map((part) => points.map((point) => point[part]));
    const line = { color: colour("read"), width: 1.5 };
    return [
      [{ mode: "lines+markers", x, y, line, cliponaxis: false, ...tips(texts) }],
      { xaxis: timeAxis(series, width), yaxis: { range: [0, 1.04], tickformat: ".0%", dtick: 0.25 } },
    ];
  },

  calls(series, width) {
    const parts = ["read", "written", "uncached"];
    const count = series.tips.length;
    const x = series.tips.map((_, index) => index);
    const heights = x.map((_, index) => parts.reduce((sum, part) => sum + series[part][index], 0));
    const tallest = Math.max(1, ...heights);
    const marks = (numbers, symbol, name) => ({
      mode: "markers", x: numbers, y: numbers.map((n) => heights[n] + tallest * 0.05),
      marker: { symbol, size: width / count > 12 ? 9 : 6, color: colour(name) }, cliponaxis: false,
      ...tips(numbers.map((n) => series.tips[n])),
    });
    const rule = (at, line) => ({ type: "line", x0: at, x1: at, y0: 0, y1: 1, yref: "paper", line });
    // A label is left out where it would run into the one before. The table has them all.
    let labelled = -Infinity;
    const labels = series.pauses.filter(([n]) => (n - labelled) * width / count > 60 && (labelled = n));
    const slots = Math.max(count, Math.min(12, Math.floor(width / 60)));
    const labelWidth = 16 + 8 * String(series.numbers.at(-1)).length;
    const every = [1, 2, 5, 10, 20, 50, 100, 200, 500].find((step) => step * (width - 70) / slots > labelWidth) ?? 500;
    const tickvals = x.filter((index) => (series.numbers[0] + index) % every === 0);
    return [
      [
        ...parts.map((part) => ({ type: "bar", x, y: series[part], marker: { color: colour(part) }, ...tips(series.tips) })),
        marks(series.misses, "triangle-down", "bad"),
        marks(series.pings, "circle-open", "text"),
      ],
      {
        barmode: "stack",
        bargap: width / count > 6 ? 0.2 : 0,
        xaxis: { range: [-0.7, slots - 0.3], tickvals, ticktext: tickvals.map((index) => `${series.numbers[index]}`) },
        yaxis: { tickformat: "~s", range: [0, tallest * 1.12] },
        shapes: [
          ...series.pauses.map(([n]) => rule(n - 0.5, { color: colour("quiet"), width: 1, dash: "dot" })),
          ...series.chosen.map((n) => rule(n, { color: colour("bad"), width: 2 })),
        ],
        annotations: labels.map(([n, text]) => ({
          x: n - 0.5, y: 1, yref: "paper", yanchor: "bottom", text, showarrow: false,
        })),
      },
    ];
  },
};

function draw(element) {
  const series = JSON.parse(element.closest("[data-series]").dataset.series);
  const { clientWidth: width, clientHeight: height } = element;
  const [traces, layout] = CHARTS[element.dataset.chart](series, width);
  const axis = { fixedrange: true, automargin: true, zeroline: false, gridcolor: colour("line") };
  return Plotly.react(element, traces, {
    ...layout,
    width,
    height,
    xaxis: { ...axis, showgrid: false, tickangle: 0, ticklabelstandoff: 4, ...layout.xaxis },
    yaxis: { ...axis, rangemode: "tozero", ticklabelstandoff: 6, ...layout.yaxis },
    margin: { t: 20, r: 12, b: 24, l: 44 },
    showlegend: false,
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    font: { family: getComputedStyle(element).fontFamily, size: 12, color: colour("quiet") },
    hoverlabel: { bgcolor: colour("card"), bordercolor: colour("quiet"), font: { color: colour("text") }, align: "left" },
  }, { displayModeBar: false });
}

export async function drawCharts(within) {
  const charts = () => [...within.querySelectorAll("[data-chart]")];
  if (!charts().length) return;
  await plotly();
  await Promise.all(charts().map(draw));
}

export function dropCharts(within) {
  for (const element of within.querySelectorAll(".js-plotly-plot")) Plotly.purge(element);
}

matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => drawCharts(document));
addEventListener("resize", () => drawCharts(document));
