"use strict";
// User text is inserted only as text nodes, never as HTML.
(async () => {
  const getElement = (id) => document.getElementById(id);
  const createElement = (tag, className, ...children) => {
    const element = Object.assign(document.createElement(tag), { className });
    element.append(...children);
    return element;
  };
  const createSvgElement = (tag, attributes) => {
    const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
    for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
    return element;
  };
  const getMaxMagnitude = (values) =>
    values.reduce((maximum, value) => Math.max(maximum, Math.abs(value)), 0) || 1;
  const formatSigned = (value) => (value > 0 ? `+${value}` : value);
  // `intensity` is a value divided by the maximum magnitude, in [-1, 1].
  const getColor = (intensity) =>
    `rgb(${intensity < 0 ? "0 114 178" : "213 94 0"} / ${0.6 * Math.abs(intensity)})`;
  const getHatchPattern = (intensity) =>
    "repeating-linear-gradient(135deg, " +
    `${getColor(intensity)} 0 4px, ${getColor(intensity / 3)} 4px 6px)`;

  function renderBarChart({ labels, values }) {
    const low = Math.min(0, ...values);
    const range = Math.max(0, ...values) - low || 1;
    const toPercent = (value) => (100 * (value - low)) / range;
    const children = values.flatMap((value, index) => {
      const zeroLine = createElement("i", "zero");
      const bar = createElement("i", value < 0 ? "bar negative" : "bar");
      zeroLine.style.left = `${toPercent(0)}%`;
      bar.style.left = `${toPercent(Math.min(value, 0))}%`;
      bar.style.right = `${100 - toPercent(Math.max(value, 0))}%`;
      return [
        createElement("span", "verbatim", labels[index]),
        createElement("span", "track", zeroLine, bar),
        createElement("span", "number", formatSigned(value)),
      ];
    });
    return [createElement("div", "bars", ...children)];
  }

  function renderHighlightedText({ segments, values }) {
    const maxMagnitude = getMaxMagnitude(values);
    const children = segments.map((segment, index) => {
      const element = createElement("span", "", segment);
      const intensity = values[index] / maxMagnitude;
      element.style.background = intensity < 0 ? getHatchPattern(intensity) : getColor(intensity);
      element.style.fontWeight = Math.abs(intensity) > 0.5 ? "bold" : "";
      if (intensity) element.title = formatSigned(values[index]);
      return element;
    });
    return [createElement("p", "highlighted-text verbatim", ...children)];
  }

  function renderHeatMap({ image, saturation }) {
    const attributes = { src: image, alt: "Heat map of the values over the image" };
    const limit = Number(saturation.toPrecision(3));
    const ticks = [-limit, 0, limit].map((tick) => createElement("span", "", String(tick)));
    return [
      Object.assign(createElement("img", "heat-map"), attributes),
      createElement("div", "color-bar muted", ...ticks),
    ];
  }

  function renderSeriesChart({ signal, values, labels }) {
    const maxMagnitude = getMaxMagnitude(values.flat());
    return signal.flatMap((samples, channel) => {
      const chart = createSvgElement("svg", {
        class: "series",
        viewBox: `0 0 ${samples.length} 100`,
        preserveAspectRatio: "none",
      });
      const finiteSamples = samples.map(Number).filter(Number.isFinite);
      const low = Math.min(...finiteSamples);
      const range = Math.max(...finiteSamples) - low || 1;
      values[channel].forEach((value, x) => {
        const intensity = value / maxMagnitude;
        const height = 50 * Math.abs(intensity);
        chart.append(createSvgElement("rect", {
          x,
          y: intensity < 0 ? 50 : 50 - height,
          width: 1,
          height,
          fill: getColor(Math.sign(intensity)),
          "shape-rendering": "crispEdges",
        }));
      });
      const points = samples.flatMap((y, x) =>
        Number.isFinite(+y) ? [`${x + 0.5},${95 - (90 * (y - low)) / range}`] : []);
      chart.append(createSvgElement("polyline", { points: points.join(" ") }));
      return [createElement("small", "muted", labels[channel]), chart];
    });
  }

  function renderPlainText({ lines }) {
    return lines.map((line) => createElement("p", "line verbatim", line));
  }

  // The keys are the class names in panels.py.
  const renderers = {
    BarChart: renderBarChart,
    HighlightedText: renderHighlightedText,
    HeatMap: renderHeatMap,
    SeriesChart: renderSeriesChart,
    PlainText: renderPlainText,
  };

  function renderPanel({ title, caption, body }) {
    const heading = createElement("h3", "verbatim", title);
    const subheading = createElement("p", "muted verbatim", caption);
    return createElement("figure", "card", heading, subheading, ...renderers[body.type](body));
  }

  async function decodeRecords(payload) {
    const bytes = Uint8Array.from(atob(payload), (character) => character.charCodeAt(0));
    const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
    const lines = (await new Response(stream).text()).trimEnd().split("\n");
    return lines.map((line) => JSON.parse(line)).sort((a, b) => a.row - b.row);
  }

  const records = await decodeRecords(getElement("panels").dataset.rows);
  let currentIndex = 0;

  function showRecord(index) {
    currentIndex = index;
    const { row, note, panels } = records[index];
    getElement("row").value = row;
    getElement("row-note").replaceChildren(createElement("b", "", `Row ${row}. `), note);
    getElement("previous").disabled = index === 0;
    getElement("next").disabled = index === records.length - 1;
    getElement("panels").replaceChildren(...panels.map(renderPanel));
  }

  function selectRow(rowLabel) {
    if (rowLabel === "") return;
    const index = records.findIndex(({ row }) => row === Number(rowLabel));
    if (index >= 0) return showRecord(index);
    getElement("row-note").replaceChildren(
      `Row ${rowLabel} isn't in this report. Previous and Next step through the included rows.`);
    getElement("panels").replaceChildren();
  }

  getElement("row").addEventListener("input", (event) => selectRow(event.target.value));
  getElement("worst")?.addEventListener("change", (event) => selectRow(event.target.value));
  getElement("previous").addEventListener("click", () => showRecord(currentIndex - 1));
  getElement("next").addEventListener("click", () => showRecord(currentIndex + 1));
  showRecord(0);
})();
