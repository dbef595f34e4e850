// The playground. Whatever the model or the server says goes into the page as a text node.

const $ = id => document.getElementById(id);
let history = [];  // chat messages, without the system prompt
let images = [];  // data: URLs for the next message
let running = null;  // the AbortController of the reply being made

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

async function request(path, options = {}) {
  const key = sessionStorage.getItem("key");
  const headers = {"Content-Type": "application/json", ...key && {Authorization: `Bearer ${key}`}};
  const reply = await fetch(path, {...options, headers}).catch(error => {
    throw error.name === "AbortError" ? error : new Error(`No answer from the server (${error.message}).`);
  });
  $("unlock").hidden = reply.status !== 401;
  if (reply.ok) return reply;
  if (reply.status === 401) {
    $("key").focus();
    throw new Error(key ? "The server does not know that key." : "");
  }
  const body = await reply.json().catch(() => ({}));
  throw new Error(body.error?.message ?? `The server answered ${reply.status}.`);
}

async function* chunks(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", part; !(part = await reader.read()).done;) {
    const lines = (rest + part.value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter(each => each.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice(6));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("The connection closed before the reply ended.");
}

function requestBody(added) {
  const garbled = [...$("settings").elements].find(field => field.validity.badInput);  // it reads as empty
  if (garbled) throw new Error(`${garbled.labels[0].textContent.trim()} in Settings is not a number.`);
  const {system, tools, thinking, ...numbers} = Object.fromEntries(new FormData($("settings")));
  const messages = [...system.trim() ? [{role: "system", content: system}] : [], ...history, ...added];
  const body = {messages, stream: true, stream_options: {include_usage: true}};
  for (const [name, value] of Object.entries(numbers)) if (value) body[name] = Number(value);
  if (thinking) body.chat_template_kwargs = {enable_thinking: thinking === "on"};
  try {
    if (tools.trim()) body.tools = [JSON.parse(tools)].flat();
  } catch (error) {
    throw new Error(`The tools in Settings are not valid JSON: ${error.message}`);
  }
  return JSON.stringify(body);
}

// Keeps the log at its end, unless the reader has scrolled back.
function following(change) {
  const log = $("log"), atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 60;
  change();
  if (atEnd) log.scrollTop = log.scrollHeight;
}

class Reply {
  message = {role: "assistant", content: ""};
  calls = [];  // each call's box
  times = [];  // ms, of the chunks that held tokens
  began = performance.now();
  thought = element("div", {className: "text"});
  reasoning = element("details", {className: "reasoning", open: true, hidden: true},
    element("summary", {}, "Reasoning"), this.thought);
  answer = element("div", {className: "text answer"});
  facts = element("small", {}, "Waiting for the first token…");
  view = element("article", {className: "assistant"}, this.reasoning, this.answer, this.facts);

  add({choices: [choice], usage}) {
    this.usage = usage ?? this.usage;
    if (!choice) return;
    const {role, content, reasoning, tool_calls: calls = []} = choice.delta;
    if (!role) this.times.push(performance.now());
    this.ending = choice.finish_reason;
    this.facts.textContent = "";
    if (reasoning) {
      this.message.reasoning = (this.message.reasoning ?? "") + reasoning;
      this.reasoning.hidden = false;
      this.thought.append(reasoning);
    }
    if (content) {
      this.message.content += content;
      this.answer.append(content);
    }
    for (const {index, id, function: {name, arguments: piece = ""}} of calls) {
      if (name) {
        (this.message.tool_calls ??= [])[index] = {id, type: "function", function: {name, arguments: ""}};
        this.calls[index] = element("div", {className: "call"}, element("pre", {}, element("b", {}, name), " "));
        this.facts.before(this.calls[index]);
      }
      this.message.tool_calls[index].function.arguments += piece;
      this.calls[index].firstChild.append(piece);
    }
  }

  finish() {
    const {times} = this, tokens = this.usage?.completion_tokens ?? times.length;
    const seconds = (times.at(-1) - times[0]) / 1000;
    const cached = this.usage?.prompt_tokens_details?.cached_tokens;
    this.facts.textContent = [
      `${tokens} token${tokens === 1 ? "" : "s"}`,
      seconds > 0 && `${((tokens - 1) / seconds).toFixed(1)} tokens/s`,
      times.length && `first after ${((times[0] - this.began) / 1000).toFixed(2)} s`,
      cached && `${cached} of ${this.usage.prompt_tokens} prompt tokens cached`,
      this.ending === "length" && "cut at the token limit",
      !this.ending && "stopped",
    ].filter(Boolean).join(" · ");
    const parts = this.message.content.split(/^```.*\n?/m);  // every second one is fenced code
    this.answer.replaceChildren(...parts.flatMap((part, n) =>
      n % 2 ? element("pre", {}, part) : part.replace(/^\n+|\n+$/g, "") || []));
    if (this.ending === "tool_calls") this.askForResults();
  }

  // The page runs no tool. The user types what each would have returned.
  askForResults() {
    const calls = this.message.tool_calls;
    const fields = calls.map((call, index) => this.calls[index].appendChild(
      element("input", {ariaLabel: `Result of ${call.function.name}`, placeholder: "Its result"})));
    const button = element("button", {className: "results"}, "Send results");
    const form = element("form", {}, ...this.calls, element("div", {className: "row"}, button));
    form.onsubmit = event => {
      event.preventDefault();
      if (running || history.at(-1) !== this.message) return;
      converse(calls.map((call, n) => ({role: "tool", tool_call_id: call.id, content: fields[n].value})));
      $("message").focus();
    };
    this.facts.before(form);
    fields[0].focus();
  }
}

// Sends the history and these messages. Says whether they became part of it.
async function converse(added, ...views) {
  const reply = new Reply(), mine = history;
  running = new AbortController();
  showRunning();
  $("problem").textContent = "";
  $("log").append(...views, reply.view);
  $("log").scrollTop = $("log").scrollHeight;
  try {
    const options = {method: "POST", body: requestBody(added), signal: running.signal};
    for await (const chunk of chunks(await request("v1/chat/completions", options))) {
      following(() => reply.add(chunk));
    }
  } catch (error) {
    if (error.name !== "AbortError") $("problem").textContent = error.message;
  }
  running = null;
  showRunning();
  if (mine !== history) return true;  // a new chat has begun meanwhile
  if (!reply.times.length) {
    for (const view of [...views, reply.view]) view.remove();
    return false;
  }
  for (const old of $("log").querySelectorAll("input, .results")) old.disabled = true;
  history.push(...added, reply.message);
  following(() => reply.finish());
  return true;
}

function showRunning() {
  if ([$("send"), $("stop")].includes(document.activeElement)) $("message").focus();
  $("send").hidden = Boolean(running);
  $("stop").hidden = !running;
  $("log").ariaBusy = String(Boolean(running));  // a screen reader waits for the whole reply
}

function showImages() {
  $("attached").replaceChildren(...images.map((src, index) => element("button", {
    type: "button",
    onclick() { images.splice(index, 1); showImages(); $("message").focus(); },
  }, element("img", {src, alt: `Image ${index + 1}`}), "Remove")));
}

async function addImages(files) {
  for (const file of [...files]) {
    if (!file.type.startsWith("image/")) {
      $("problem").textContent = `${file.name} is not an image.`;
      continue;
    }
    const reader = new FileReader();
    await new Promise(resolve => { reader.onloadend = resolve; reader.readAsDataURL(file); });
    if (reader.result) images.push(reader.result);
  }
  $("files").value = "";
  showImages();
}

async function showModel() {
  try {
    const {data: [card]} = await (await request("v1/models")).json();
    $("model").textContent = `${card.id} · ${card.max_model_len.toLocaleString()} tokens of context`;
    $("problem").textContent = "";
    $("message").focus();
  } catch (error) {
    $("problem").textContent = error.message;
  }
}

$("composer").onsubmit = async event => {
  event.preventDefault();
  const text = $("message").value, urls = images;
  if (running || !(text.trim() || urls.length)) return;
  const parts = urls.map(url => ({type: "image_url", image_url: {url}}));
  const content = urls.length ? [...parts, {type: "text", text}] : text;
  const view = element("article", {className: "user"},
    ...urls.map(src => element("img", {src, alt: "Your image"})), element("div", {className: "text"}, text));
  $("message").value = "";
  images = [];
  showImages();
  if (await converse([{role: "user", content}], view)) return;
  $("message").value ||= text;  // nothing came of it, so it is there to be mended
  images = [...urls, ...images];
  showImages();
};
$("message").onkeydown = event => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("composer").requestSubmit();
};
$("message").onpaste = event => addImages(event.clipboardData.files);
$("chat").ondragover = event => event.preventDefault();
$("chat").ondrop = event => {
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  addImages(event.dataTransfer.files);
};
$("attach").onclick = () => $("files").click();
$("files").onchange = () => addImages($("files").files);
$("stop").onclick = () => running?.abort();
document.onkeydown = event => { if (event.key === "Escape") running?.abort(); };
$("clear").onclick = () => {
  running?.abort();
  history = [];
  $("log").replaceChildren();
  $("problem").textContent = "";
  $("message").focus();
};
$("settings").onsubmit = event => event.preventDefault();
$("unlock").onsubmit = event => {
  event.preventDefault();
  sessionStorage.setItem("key", $("key").value.trim());
  showModel();
};
showModel();
