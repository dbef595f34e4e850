// The forms of /docs. Each shows the reply to its latest request only.

// Returns JSON indented, and any other text as it is.
function indented(text) {
  // A number keeps its own digits where the browser allows, since a 64-bit seed would be rounded.
  const keepDigits = (name, value, context) =>
    typeof value === "number" && context?.source ? JSON.rawJSON(context.source) : value;
  try {
    return JSON.stringify(JSON.parse(text, keepDigits), null, 2);
  } catch {
    return text;
  }
}

function connect(form) {
  const {path, body, stop} = form.elements;
  const status = form.querySelector("output");
  const shown = form.querySelector("pre");
  const follower = new Follower(shown);
  let latest = null;  // This is the AbortController of the latest request.

  function say(text, isProblem = false) {
    status.textContent = text;
    status.classList.toggle("problem", isProblem);
  }

  async function showEvents(reply, signal) {
    // Scrolling lays the page out, so it is done once a frame and not once a line.
    let frame = null;
    for await (const line of lines(reply)) {
      signal.throwIfAborted();
      shown.append(line.replace(/^(data: )(.*)/s, (_, field, data) => field + indented(data)) + "\n");
      frame ??= requestAnimationFrame(() => {
        frame = null;
        if (!signal.aborted) follower.keepUp();
      });
    }
  }

  async function exchange(signal) {
    const began = performance.now();
    const headers = requestHeaders($("key").value.trim());
    const reply = await fetch(`.${path.value}`, {method: form.dataset.method, headers, body: body?.value, signal});
    const outcome = `${reply.status} ${reply.statusText}`.trim();
    say(`${outcome}, receiving…`);
    if (reply.headers.get("content-type")?.startsWith("text/event-stream")) {
      follower.resume();
      await showEvents(reply, signal);
    } else {
      shown.textContent = indented(await reply.text());
      follower.rewind();
    }
    say(`${outcome}, after ${((performance.now() - began) / 1000).toFixed(2)} s`, !reply.ok);
  }

  stop.onclick = () => latest.abort();
  form.onsubmit = async event => {
    event.preventDefault();
    latest?.abort();
    const mine = new AbortController();
    latest = mine;
    shown.replaceChildren();
    say("Waiting for the reply…");
    stop.disabled = false;
    try {
      await exchange(mine.signal);
    } catch {
      if (mine !== latest) return;
      if (mine.signal.aborted) say("Stopped.");
      else say(shown.firstChild ? "The connection was lost." : "No answer from the server.", true);
    }
    if (mine === latest) stop.disabled = true;
  };
}

for (const form of document.forms) connect(form);
