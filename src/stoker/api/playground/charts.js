// The server's state and the charts of the last two minutes, from /metrics once a second.

const SECONDS = 120;
// These two give the viewBox of a chart.
const WIDTH = 120;
const HEIGHT = 40;
const POLL_TIMEOUT_MS = 5000;

const figure = value => value.toLocaleString("en", {maximumFractionDigits: value < 100 ? 1 : 0});
const rate = value => `${figure(value)} tokens/s`;
const duration = value => value < 1 ? `${figure(1000 * value)} ms` : `${figure(value)} s`;
const percent = value => value > 0 && value < 0.001 ? "<0.1%" : `${figure(100 * value)}%`;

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
  {title: "Cache in use", show: value => `${figure(value)} tokens`,
    read: now => [Math.round(now["vllm:kv_cache_usage_perc"] * now.cacheTokens)],
    note: now => percent(now["vllm:kv_cache_usage_perc"])},
  {title: "Prefix hit rate, since the start", show: percent, least: 1,
    read: now => [now["vllm:prefix_cache_hits_total"] / now["vllm:prefix_cache_queries_total"]]},
  {title: "Worker restarts", show: figure, least: 1,
    read: now => [now["stoker_worker_restarts_total"]]},
];

// A stretch is a run of samples from one server with no failed poll among them. No line joins two
// stretches, and only the current one gives figures.
let stretch = 0;
let before = null;  // The current stretch's latest metrics and their time, if it has any.

function mean(gain, histogram) {
  return gain(`${histogram}_sum`) / gain(`${histogram}_count`);
}

// Returns each metric's samples, summed over their labels, and the cache's size as `cacheTokens`.
function parseMetrics(text) {
  const sums = {};
  for (const [, name, value] of text.matchAll(/^([\w:]+)(?:\{[^\n]*\})? (\S+)$/gm)) {
    sums[name] = (sums[name] ?? 0) + Number(value);
  }
  const cacheLabel = name => text.match(`\nvllm:cache_config_info.*[{,]${name}="(\\d+)"`)?.[1];
  return {...sums, cacheTokens: cacheLabel("num_gpu_blocks") * cacheLabel("block_size")};
}

function pathOf(samples, place) {
  const steps = samples.map((sample, index) => {
    const point = place(sample);
    // A move is followed by a line to the same point, so that a lone sample shows as a dot.
    return samples[index - 1]?.stretch === sample.stretch ? `L${point}` : `M${point}L${point}`;
  });
  const path = document.createElementNS("http://www.w3.org/2000/svg", "path");
  path.setAttribute("d", steps.join(""));
  return path;
}

// `now` is null while the server does not answer.
function draw({show, note, names = [""], least = 0, samples, view}, time, now) {
  const span = Math.max(20, time - (samples[0]?.time ?? time));  // It grows until SECONDS have passed.
  const series = names.map((_, line) => samples
    .map(sample => ({...sample, value: sample.values[line]}))
    .filter(sample => Number.isFinite(sample.value)));
  const current = series.map(line => line.filter(sample => sample.stretch === stretch));
  const highest = all => Math.max(0, ...all.flat().map(sample => sample.value));

  const readings = view.querySelector("b").children;
  const [since, most] = view.querySelector("small").children;
  current.forEach((line, index) => {
    const placeholder = index === 0 ? "–" : "";  // A chart without figures shows one dash.
    readings[index].textContent = line.length ? `${show(line.at(-1).value)} ${names[index]}` : placeholder;
  });
  if (note) readings[1].textContent = now ? note(now) : "";
  since.textContent = `−${Math.round(span)} s`;
  most.textContent = highest(current) ? `peak ${show(highest(current))}` : "";

  const top = Math.max(highest(series), least) || 1;
  const place = sample => [WIDTH * (1 - (time - sample.time) / span), HEIGHT * (1 - sample.value / top)]
    .map(coordinate => coordinate.toFixed(1)).join(" ");
  view.querySelector("svg").replaceChildren(...series.map(line => pathOf(line, place)));
}

// Returns null if there is no answer, or one from something else, such as a proxy's error page.
async function readMetrics() {
  try {
    const reply = await fetch("metrics?page", {signal: AbortSignal.timeout(POLL_TIMEOUT_MS)});
    const now = parseMetrics(await reply.text());
    return reply.ok && "stoker_start_time_seconds" in now ? now : null;
  } catch {
    return null;
  }
}

function showStatus(now) {
  let state = "no answer";
  if (now) state = now["stoker_replicas_serving"] ? "serving" : "the worker is down";
  // A screen reader would announce the same words again each second.
  if ($("status").textContent !== `● ${state}`) $("status").textContent = `● ${state}`;
  $("status").classList.toggle("down", state !== "serving");
}

async function poll() {
  const now = await readMetrics();
  const time = performance.now() / 1000;
  // A server can be replaced between two polls, and then only its start time tells.
  if (before && now?.["stoker_start_time_seconds"] !== before.now["stoker_start_time_seconds"]) {
    stretch++;
    before = null;
    forgetModel();
  }
  if (now && !before) forgetServerProblem();
  if (!now) forgetModel();
  else if (modelIsDue) showModel();
  const gain = name => now[name] - before?.now[name];
  for (const chart of CHARTS) {
    chart.samples = chart.samples.filter(old => time - old.time < SECONDS);
    if (now) chart.samples.push({time, stretch, values: chart.read(now, gain, time - before?.time)});
    draw(chart, time, now);
  }
  before = now && {now, time};
  showStatus(now);
  setTimeout(poll, 1000);
}

for (const chart of CHARTS) {
  chart.samples = [];
  chart.view = $("chart").content.firstElementChild.cloneNode(true);
  chart.view.querySelector("span").textContent = chart.title;
  $("charts").append(chart.view);
}
poll();
