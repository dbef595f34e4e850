// Charts of the last two minutes, from /metrics once a second.

const SECONDS = 120;
const WIDTH = 120, HEIGHT = 40;  // the viewBox of a chart

const figure = value => value.toLocaleString("en", {maximumFractionDigits: value < 100 ? 1 : 0});
const rate = value => `${figure(value)} tokens/s`;
const duration = value => value < 1 ? `${figure(1000 * value)} ms` : `${figure(value)} s`;
const percent = value => `${figure(100 * value)}%`;

// `read` gets the metrics now, what each has gained since the last sample, and the seconds since.
// It gives a value for each line. NaN means that there was nothing to measure.
const CHARTS = [
  {title: "Output throughput", show: rate,
    read: (now, gain, seconds) => [gain("vllm:generation_tokens_total") / seconds]},
  {title: "Prompts taken in", show: rate,
    read: (now, gain, seconds) => [gain("vllm:prompt_tokens_total") / seconds]},
  {title: "Time to first token", show: duration,
    read: (now, gain) => [mean(gain, "vllm:time_to_first_token_seconds")]},
  {title: "Time between tokens", show: duration,
    read: (now, gain) => [mean(gain, "vllm:inter_token_latency_seconds")]},
  {title: "Queue", show: figure, names: ["running", "waiting"], least: 1,
    read: now => [now["vllm:num_requests_running"], now["vllm:num_requests_waiting"]]},
  {title: "Cache in use", show: percent, least: 0.01,
    read: now => [now["vllm:kv_cache_usage_perc"]]},
  {title: "Prefix hit rate, since the start", show: percent, least: 1,
    read: now => [now["vllm:prefix_cache_hits_total"] / now["vllm:prefix_cache_queries_total"]]},
  {title: "Worker restarts", show: figure, least: 1,
    read: now => [now["stoker_worker_restarts_total"]]},
];

function mean(gain, histogram) {
  return gain(`${histogram}_sum`) / gain(`${histogram}_count`);
}

// Each metric's samples, summed over their labels.
function parse(text) {
  const sums = {};
  for (const [, name, value] of text.matchAll(/^([\w:]+)(?:\{[^\n]*\})? (\S+)$/gm)) {
    sums[name] = (sums[name] ?? 0) + Number(value);
  }
  return sums;
}

function draw({show, names = [""], least = 0, samples, view}, time) {
  const span = Math.max(20, time - samples[0].time);  // it grows until SECONDS have passed
  const lines = names.map((_, n) => samples
    .map(sample => [WIDTH * (1 - (time - sample.time) / span), sample.values[n]])
    .filter(([, value]) => Number.isFinite(value)));
  const peak = Math.max(0, ...lines.flat().map(([, value]) => value)), top = Math.max(peak, least) || 1;
  const readings = view.querySelector("b").children, [since, most] = view.querySelector("small").children;
  lines.forEach((line, n) => {
    readings[n].textContent = line.length ? `${show(line.at(-1)[1])} ${names[n]}` : "–";
  });
  since.textContent = `−${Math.round(span)} s`;
  most.textContent = peak ? `peak ${show(peak)}` : "";
  view.querySelector("svg").replaceChildren(...lines.map(line => {
    const points = line.map(([x, value]) => `${x.toFixed(1)} ${(HEIGHT * (1 - value / top)).toFixed(1)}`);
    const path = document.createElementNS("http://www.w3.org/2000/svg", "path");
    if (points.length) path.setAttribute("d", `M${points[0]}L${points.join(" ")}`);  // one point is a dot
    return path;
  }));
}

let before = null;
async function sample() {
  const status = document.getElementById("status");
  try {
    const reply = await fetch("metrics?page", {signal: AbortSignal.timeout(5000)});
    if (!reply.ok) throw new Error();
    const now = parse(await reply.text()), time = performance.now() / 1000;
    // A counter falls when the server is started again.
    const gain = name => now[name] >= before?.now[name] ? now[name] - before.now[name] : NaN;
    for (const chart of CHARTS) {
      chart.samples = chart.samples.filter(old => time - old.time < SECONDS);
      chart.samples.push({time, values: chart.read(now, gain, time - before?.time)});
      draw(chart, time);
    }
    before = {now, time};
  } catch {
    before = null;
  }
  const state = before ? "● serving" : "● no answer";
  if (status.textContent !== state) status.textContent = state;
  status.classList.toggle("down", !before);
  setTimeout(sample, 1000);
}

for (const chart of CHARTS) {
  chart.samples = [];
  chart.view = document.getElementById("chart").content.firstElementChild.cloneNode(true);
  chart.view.querySelector("span").textContent = chart.title;
  document.getElementById("charts").append(chart.view);
}
sample();
