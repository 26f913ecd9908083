
// Draws the timeline and the scatter from #pictures. Text from the data goes in through textContent or the canvas only.
(() => {
  "use strict";
  const { timeline, scatter, places } = JSON.parse(document.getElementById("pictures").textContent);
  const FONT = "12px system-ui, sans-serif";
  // A limit this many times the peak would flatten the picture, so it is named and not drawn.
  const FARTHEST_LIMIT = 3;
  const WIDEN_GAPS = 2; // uPlot's mode that keeps a line broken across the points of the other lines
  const MARKS = {
    "out of memory": ["✖", "red"], rescue: ["✚", "green"], restart: ["↻", "ink"], load: ["▲", "c3"],
    save: ["▼", "c3"], evaluation: ["◆", "c6"], trial: ["■", "c4"], "workers start": ["●", "c5"],
  };
  const SIZE_TICKS = Array.from({ length: 50 }, (_, power) => 2 ** power);
  const TIME_TICKS = [0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900,
    1800, 3600, 7200, 21600, 43200, 86400, 172800, 604800, 2592000];
  const COUNT_TICKS = Array.from({ length: 36 }, (_, at) => [1, 2, 5][at % 3] * 10 ** Math.floor(at / 3));

  const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
  const number = (value, digits = 0) => value.toLocaleString("en-US", { maximumFractionDigits: digits });

  function add(parent, name, className = "", text = "") {
    return parent.appendChild(Object.assign(document.createElement(name), { className, textContent: text }));
  }

  function size(bytes) {
    if (bytes == null) return "";
    const power = Math.max(0, Math.min(4, Math.floor(Math.log2(Math.max(1, bytes)) / 10)));
    const value = bytes / 1024 ** power;
    return `${number(value, value < 10 ? 2 : value < 100 ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
  }

  function duration(seconds) {
    const [hours, minutes] = [Math.floor(seconds / 3600), Math.floor((seconds % 3600) / 60)];
    const rest = number(seconds % 60, 3);
    return [hours && `${hours} h`, minutes && `${minutes} min`, (rest !== "0" || seconds < 60) && `${rest} s`]
      .filter(Boolean).join(" ");
  }

  // The index of the last entry that starts at or before x, or -1.
  function lastBefore(entries, x) {
    let [low, high] = [0, entries.length];
    while (low < high) {
      const middle = (low + high) >> 1;
      if (entries[middle][0] <= x) low = middle + 1;
      else high = middle;
    }
    return low - 1;
  }

  function axis(options) {
    const rule = { stroke: () => colour("rule"), width: 1 };
    return { stroke: () => colour("muted"), font: FONT, labelFont: FONT, grid: rule, ticks: rule, ...options };
  }

  const sizeAxis = () => axis({ size: 76, space: 36, incrs: SIZE_TICKS, values: (_, ticks) => ticks.map(size) });

  function stroke(chart, name, dash, ...points) {
    const { ctx } = chart;
    Object.assign(ctx, { strokeStyle: colour(name), lineWidth: devicePixelRatio });
    ctx.setLineDash(dash.map((length) => length * devicePixelRatio));
    ctx.beginPath();
    points.forEach(([x, y]) => ctx.lineTo(x, y));
    ctx.stroke();
  }

  function write(chart, name, text, x, y, textAlign) {
    const font = `${12 * devicePixelRatio}px system-ui, sans-serif`;
    Object.assign(chart.ctx, { fillStyle: colour(name), font, textAlign, textBaseline: "bottom" }).fillText(text, x, y);
  }

  function drawLimit(chart, limit, pinned = []) {
    const { left, width } = chart.bbox;
    const y = chart.valToPos(limit, "y", true);
    stroke(chart, "red", [6, 4], [left, y], [left + width, y]);
    // The label moves right until no finding's pin covers it.
    const [pinReach, labelWidth] = [16 * devicePixelRatio, 90 * devicePixelRatio];
    const pins = pinned.map((x) => chart.valToPos(x, "x", true)).sort((a, b) => a - b);
    const start = pins.reduce((x, pin) => (pin > x - pinReach && pin < x + labelWidth + pinReach ? pin + pinReach : x), left + 4);
    write(chart, "red", `limit ${size(limit)}`, start, y - 2, "left");
  }

  function drawMarks(chart, hiddenKinds) {
    const { top, height } = chart.bbox;
    const { min, max } = chart.scales.x;
    const shown = timeline.marks.filter(([kind, x]) => x >= min && x <= max && !hiddenKinds.has(kind));
    const lastDrawn = {};
    for (const [kind, value] of shown) {
      const x = chart.valToPos(value, "x", true);
      if (x - lastDrawn[kind] < 5 * devicePixelRatio) continue;
      lastDrawn[kind] = x;
      const [symbol, name] = MARKS[kind];
      chart.ctx.globalAlpha = 0.55;
      if (shown.length < 60) stroke(chart, name, [2, 3], [x, top], [x, top + height]);
      chart.ctx.globalAlpha = 1;
      write(chart, name, symbol, x, top, "center");
    }
  }

  function drawTimeline(section) {
    const isTime = timeline.axis === "seconds";
    const spot = (x) => (isTime ? duration(x) : `event ${number(x)}`);
    const stepAt = (x) => timeline.steps[lastBefore(timeline.steps, x)]?.[1];
    const xs = timeline.panels.flatMap((panel) => panel.lines.flatMap(({ points }) => [points[0][0], points.at(-1)[0]]))
      .concat(timeline.marks.map((mark) => mark[1]), Object.values(places).map((place) => place[2] ?? []).flat());
    const [first, last] = [xs.reduce((a, b) => Math.min(a, b)), xs.reduce((a, b) => Math.max(a, b))];
    const whole = { min: first, max: last + Math.max((last - first) / 80, 0.001) };
    const hiddenKinds = new Set();
    const charts = [];
    let view = whole;

    const tools = add(section, "div", "tools");
    add(tools, "span", "", "Drag to zoom.");
    for (const [kind, [symbol, name]] of Object.entries(MARKS)) {
      const marked = timeline.marks.filter((mark) => mark[0] === kind).length;
      if (!marked) continue;
      const label = add(tools, "label");
      Object.assign(add(label, "input"), { type: "checkbox", checked: true }).addEventListener("change", (event) => {
        hiddenKinds[event.target.checked ? "delete" : "add"](kind);
        charts.forEach((chart) => chart.redraw());
      });
      add(label, "span", "", ` ${symbol} `).style.color = `var(--${name})`;
      label.append(`${kind} (${number(marked)})`);
    }
    const reset = Object.assign(add(tools, "button", "", "Whole run"), { disabled: true });

    function zoom(range) {
      view = range;
      reset.disabled = range === whole;
      Object.assign(section.dataset, { from: range.min, to: range.max });
      charts.forEach((chart) => chart.setScale("x", range));
    }

    function describeCursor(chart) {
      if (!(chart.cursor.left >= 0)) return void (readout.textContent = "");
      const x = chart.posToVal(chart.cursor.left, "x");
      const reach = (6 * (view.max - view.min)) / chart.over.clientWidth;
      const near = timeline.marks.filter(([kind, at]) => Math.abs(at - x) < reach && !hiddenKinds.has(kind));
      const step = stepAt(x) && `step ${number(stepAt(x))}`;
      readout.textContent = [spot(x), step, ...near.slice(0, 3).map((mark) => mark[2])].filter(Boolean).join(" · ");
    }

    timeline.panels.forEach((panel, index) => {
      const highest = panel.lines.reduce((top, { points }) => points.reduce((y, at) => Math.max(y, at[1]), top), 1);
      const drawsLimit = panel.limit != null && panel.limit <= FARTHEST_LIMIT * highest;
      const title = add(section, "h3", "", panel.title);
      if (panel.limit && !drawsLimit) add(title, "span", "muted", ` · the limit of ${size(panel.limit)} is far above`);
      const holder = add(section, "div");
      const pins = Object.entries(places).filter(([, place]) => place[1] === index).map(([finding, place]) => {
        const pin = Object.assign(document.createElement("a"), { className: "badge pin", textContent: finding });
        return [Object.assign(pin, { href: `#finding-${finding}`, id: `pin-${finding}` }), place[2]];
      });
      const placePins = (chart) => pins.forEach(([pin, x], at) => {
        const left = chart.valToPos(x, "x");
        const crowd = pins.slice(0, at).filter(([, other]) => Math.abs(chart.valToPos(other, "x") - left) < 22).length;
        const isSeen = x >= view.min && x <= view.max;
        Object.assign(pin.style, { left: `${left}px`, top: `${6 + 24 * crowd}px`, display: isSeen ? "" : "none" });
        const { top, height } = chart.bbox;
        const onCanvas = chart.valToPos(x, "x", true);
        if (isSeen) stroke(chart, "ink", [], [onCanvas, top + 16 * devicePixelRatio], [onCanvas, top + height]);
      });
      const stepLabels = (_, ticks) => ticks.map((x) => (stepAt(x) ? `step ${number(stepAt(x))}` : ""));
      const xAxis = { space: 100, incrs: isTime ? TIME_TICKS : COUNT_TICKS, size: 26 };
      const columns = panel.lines.map(({ points }) => [points.map((at) => at[0]), points.map((at) => at[1])]);
      const data = uPlot.join(columns, columns.map(() => [WIDEN_GAPS, WIDEN_GAPS]));
      const chart = new uPlot({
        width: holder.clientWidth,
        height: timeline.panels.length > 1 ? 250 : 300,
        padding: [18, 24, 0, 0],
        scales: {
          x: { time: false, range: () => [view.min, view.max] },
          y: { range: (_, __, top) => [0, 1.1 * Math.max(top ?? highest, drawsLimit ? panel.limit : 1)] },
        },
        axes: [
          axis({ ...xAxis, values: (_, ticks) => ticks.map(spot) }),
          sizeAxis(),
          ...(timeline.steps.length
            ? [axis({ ...xAxis, scale: "x", side: 2, size: 16, gap: 0, values: stepLabels, grid: { show: false }, ticks: { show: false } })]
            : []),
        ],
        series: [{}, ...panel.lines.map((line, at) => ({
          label: line.label,
          stroke: () => colour(`c${at % 7}`),
          paths: line.is_stepped ? uPlot.paths.stepped({ align: -1 }) : undefined,
          width: line.is_faint ? 1.25 : 2,
          points: { show: line.points.length < 6, size: 5, fill: () => colour(`c${at % 7}`) },
          value: (_, __, series, row) => (row == null ? "" : size(line.points[lastBefore(line.points, data[0][row])]?.[1])),
        }))],
        cursor: {
          y: false,
          points: { show: false },
          drag: { setScale: false },
          sync: { key: "timeline" },
          bind: { dblclick: () => () => zoom(whole) },
        },
        hooks: {
          draw: [(chart) => {
            chart.ctx.save();
            if (drawsLimit) drawLimit(chart, panel.limit, pins.map(([, x]) => x));
            drawMarks(chart, hiddenKinds);
            placePins(chart);
            chart.ctx.restore();
          }],
          setSelect: [(chart) => {
            const { left, width } = chart.select;
            if (width < 4) return;
            const range = { min: chart.posToVal(left, "x"), max: chart.posToVal(left + width, "x") };
            requestAnimationFrame(() => {
              charts.forEach((one) => one.setSelect({ left: 0, width: 0 }, false));
              if (range.max - range.min > (isTime ? 0.004 : 4)) zoom(range);
            });
          }],
          setCursor: [describeCursor],
        },
      }, data, holder);
      chart.over.append(...pins.map(([pin]) => pin));
      charts.push(chart);
    });
    const readout = add(section, "p", "readout");
    reset.addEventListener("click", () => zoom(whole));
    zoom(whole);

    for (const link of document.querySelectorAll("a.show")) {
      link.addEventListener("click", () => {
        const x = places[link.dataset.finding][2];
        document.querySelectorAll(".pin").forEach((pin) => pin.classList.toggle("chosen", pin.id === `pin-${link.dataset.finding}`));
        if (x != null && (x < view.min || x > view.max)) zoom(whole);
      });
    }
    return charts;
  }

  function drawScatter(section) {
    add(section, "h3", "", scatter.y_label);
    const holder = add(section, "div");
    const failed = scatter.failed ? [[...scatter.failed, true]] : [];
    const rows = [...scatter.points, ...failed].sort((one, other) => one[0] - other[0]);
    const dots = (label, name, width) => ({
      label, stroke: () => colour(name), paths: () => null, value: (_, bytes) => size(bytes),
      points: { show: true, size: width, fill: () => colour(name) },
    });
    const column = (isFailed) => rows.map((row) => (Boolean(row[2]) === isFailed ? row[1] : null));
    return [new uPlot({
      width: holder.clientWidth,
      height: 260,
      padding: [10, 24, 0, 0],
      scales: {
        x: { time: false, range: (_, low, high) => [Math.max(0, low - (high - low) / 30 - 1), high + (high - low) / 30 + 1] },
        y: { range: (_, __, top) => [0, 1.1 * top] },
      },
      axes: [axis({ label: scatter.x_label, space: 80, size: 28, incrs: COUNT_TICKS }), sizeAxis()],
      series: [{}, dots("steps", "c0", 6), ...failed.map(() => dots("ran out, needing at least", "red", 10))],
      cursor: { y: false },
    }, [rows.map((row) => row[0]), column(false), ...failed.map(() => column(true))], holder)];
  }

  const charts = [
    ...(timeline ? drawTimeline(document.getElementById("timeline")) : []),
    ...(scatter ? drawScatter(document.getElementById("scatter")) : []),
  ];

  // In a notebook's frame, a plain link to an anchor would load the notebook into the frame.
  document.addEventListener("click", (event) => {
    const link = event.target.closest("a[href^='#']");
    if (!link) return;
    event.preventDefault();
    document.getElementById(link.getAttribute("href").slice(1))?.scrollIntoView({ block: "start" });
  }, true);

  new ResizeObserver(() => {
    for (const chart of charts) {
      const width = chart.root.parentElement.clientWidth;
      if (width && width !== chart.width) chart.setSize({ width, height: chart.height });
    }
    if (window.frameElement) frameElement.style.height = `${document.body.offsetHeight + 4}px`;
  }).observe(document.body);

  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => charts.forEach((chart) => chart.redraw(false, true)));
  document.body.dataset.drawn = charts.length;
})();
