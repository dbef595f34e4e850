// Requests to the server, the API key, and the model's name in the header.

// `param` is the request field that the server blames, if any.
class ServerError extends Error {
  constructor(message, param = null) {
    super(message);
    this.param = param;
  }
}

// The key's form has said what is wrong, so this error needs no other message.
class KeyError extends Error {}

let apiKey = stored.key();
let modelIsDue = true;  // The header does not yet name this server's model.

async function request(path, options = {}) {
  const key = apiKey;
  let reply;
  try {
    reply = await fetch(path, {...options, headers: requestHeaders(key)});
  } catch (error) {
    throw error.name === "AbortError" ? error : new ServerError("No answer from the server.");
  }
  if (reply.status === 401 || (reply.status === 431 && key)) {
    $("unlock").hidden = false;
    $("key-problem").textContent = key ? "The server does not know that key." : "";
    if (!$("message").value) $("key").focus();  // The focus does not leave a message being typed.
    throw new KeyError();
  }
  if (!reply.ok) {
    const {error} = await reply.json().catch(() => ({}));
    throw new ServerError(error?.message ?? `The server answered ${reply.status}.`, error?.param);
  }
  stored.saveKey(key);
  if ($("unlock").contains(document.activeElement)) $("message").focus();
  $("unlock").hidden = true;
  $("key-problem").textContent = "";
  return reply;
}

// Yields the chunks of a streamed chat completion.
async function* chatChunks(body, signal) {
  const reply = await request("v1/chat/completions", {method: "POST", body: JSON.stringify(body), signal});
  try {
    for await (const line of lines(reply)) {
      if (line === "data: [DONE]") return;
      if (!line.startsWith("data: ")) continue;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new ServerError(chunk.error.message);
      yield chunk;
    }
  } catch (error) {
    if (error.name === "AbortError" || error instanceof ServerError) throw error;
  }
  throw new ServerError("The connection to the server was lost.");
}

function forgetModel() {
  $("model").textContent = "";
  modelIsDue = true;
}

const POOLING_ROUTES = {embed: "/v1/embeddings or /v1/rerank", classify: "/classify, or to /v1/rerank if it is a reranker"};

// A pooling model cannot chat, so a note takes the place of the message box.
function showPoolingTask(task) {
  $("chat").classList.toggle("pooling", Boolean(task));
  $("no-chat").textContent = task
    ? `This model's task is ${task}, so it does not chat. Send requests to ${POOLING_ROUTES[task] ?? "/pooling"}. The API page has a form for each route.`
    : "";
}

async function showModel() {
  modelIsDue = false;
  try {
    const {data: [card]} = await (await request("v1/models")).json();
    $("model").textContent = `${card.id} · ${card.max_model_len.toLocaleString("en")} tokens of context`;
    showPoolingTask(card.pooling_task);
  } catch (error) {
    // The next poll tries again, unless the page is waiting for a key.
    if (!(error instanceof KeyError)) modelIsDue = true;
  }
}

$("unlock").onsubmit = event => {
  event.preventDefault();
  apiKey = $("key").value.trim();
  $("key-problem").textContent = "";
  showModel();
};
