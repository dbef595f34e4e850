// The conversation and the message box. Nothing that the user has typed is dropped: a message that
// gets no reply goes back to the box, and all of it is saved for a reload.

const follower = new Follower($("log"));
let turns = [];  // The system prompt is not among them.
let images = [];  // These data: URLs go with the next message.
let running = null;  // The exchange in progress: its `added` messages, `reply` and `controller`.
let problemIsTheServers = false;
let saveTimer = null;

function showProblem(message, {fromServer = false} = {}) {
  $("problem").textContent = message;
  problemIsTheServers = fromServer;
}

// What an earlier server said, or its silence, is no longer news once one answers.
function forgetServerProblem() {
  if (problemIsTheServers) showProblem("");
}

function showError(error) {
  if (error instanceof KeyError) return;
  if (Object.hasOwn(SETTING_READERS, error.param)) {
    showSettingProblem(error.param, error.message);
    revealSetting(error.param);
  } else {
    showProblem(error.message, {fromServer: true});
  }
}

// Returns the draft, with any of these unanswered messages that the user wrote put before it.
function draftWith(unanswered) {
  const parts = unanswered.filter(message => message.role === "user")
    .flatMap(({content}) => Array.isArray(content) ? content : [{type: "text", text: content}]);
  return {
    text: [...parts.map(part => part.text), $("message").value].filter(Boolean).join("\n\n"),
    images: [...parts.flatMap(part => part.image_url?.url ?? []), ...images],
  };
}

function setDraft(draft) {
  $("message").value = draft.text;
  images = draft.images;
  showImages();
}

// Saves the chat as it should look after a reload, which would end any reply in progress.
function save() {
  clearTimeout(saveTimer);
  saveTimer = null;
  const {added = [], reply} = running ?? {};
  const inProgress = reply?.hasBegun ? [...added.map(message => ({message})), reply.ended("The page was left.")] : [];
  $("unsaved").textContent = stored.saveChat({
    turns: [...turns, ...inProgress],
    draft: draftWith(reply?.hasBegun ? [] : added),
    settings: settingTexts(),
  });
}

function saveSoon() {
  saveTimer ??= setTimeout(save, 1000);
}

function restore({turns: savedTurns, draft, settings}) {
  turns = savedTurns;
  for (const turn of turns) {
    if (turn.message.role === "user") $("log").append(userView(turn.message));
    if (turn.message.role !== "assistant") continue;
    const view = new ReplyView(turn);
    if (turn.results) view.askForResults(sendResults);
    $("log").append(view.root);
  }
  setDraft(draft);
  restoreSettings(settings);
  follower.resume();
}

// Sends the conversation with these messages added. They join it only if a reply begins.
async function converse(added, body) {
  const reply = new Reply();
  const view = new ReplyView(reply.turn);
  const controller = new AbortController();
  const views = [...added.filter(message => message.role === "user").map(userView), view.root];
  const exchange = {added, reply, controller};
  running = exchange;
  showProblem("");
  $("log").append(...views);
  showRunning();
  follower.resume();
  let failure;
  let frame = null;
  try {
    for await (const chunk of chatChunks(body, controller.signal)) {
      reply.add(chunk);
      // Markdown is rendered once a frame, however many chunks have come.
      frame ??= requestAnimationFrame(() => {
        frame = null;
        follower.keepUp(() => view.update());
      });
    }
  } catch (error) {
    if (error.name !== "AbortError") failure = error;
  }
  cancelAnimationFrame(frame);
  if (running !== exchange) return;  // A new chat has begun meanwhile.
  running = null;
  follower.keepUp(() => {
    if (reply.hasBegun) {
      Object.assign(reply.turn, reply.ended(failure?.message));
      turns.push(...added.map(message => ({message})), reply.turn);
      view.update();
      if (reply.turn.results) view.askForResults(sendResults);
    } else {
      for (const each of views) each.remove();
      setDraft(draftWith(added));
    }
    showRunning();
  });
  if (failure && !reply.hasBegun) showError(failure);
  // The focus does not leave a message that is being typed.
  if (!$("message").value) view.root.querySelector("input")?.focus();
  save();
}

function requestWith(added) {
  return running ? null : chatRequest([...turns.map(turn => turn.message), ...added]);
}

function sendResults(results) {
  const body = requestWith(results);
  if (!body) return;
  $("message").focus();
  converse(results, body);
}

// Send and Stop each keep a place of their own, so a double click's second half finds a disabled
// button rather than the opposite one.
function showRunning() {
  if ([$("send"), $("stop")].includes(document.activeElement)) $("message").focus();
  $("send").disabled = Boolean(running);
  $("stop").disabled = !running;
  $("log").ariaBusy = String(Boolean(running));  // A screen reader waits for the whole reply.
  // Only the last reply's calls can still be answered.
  for (const control of $("log").querySelectorAll("input, .results")) {
    control.disabled = control.closest("article") !== $("log").lastElementChild;
  }
}

function showImages() {
  $("attached").replaceChildren(...images.map((src, index) => element("button", {
    type: "button",
    onclick(event) {
      if (event.detail > 1) return;  // A double click would also remove the image that moved up.
      images.splice(index, 1);
      showImages();
      $("message").focus();
    },
  }, element("img", {src, alt: `Image ${index + 1}`}), "Remove")));
  saveSoon();
}

async function addImages(files) {
  for (const file of [...files]) {
    if (!file.type.startsWith("image/")) {
      showProblem(`${file.name} is not an image.`);
      continue;
    }
    const reader = new FileReader();
    await new Promise(resolve => { reader.onloadend = resolve; reader.readAsDataURL(file); });
    if (reader.result) images.push(reader.result);
  }
  $("files").value = "";
  showImages();
}

$("composer").onsubmit = event => {
  event.preventDefault();
  const text = $("message").value;
  if (!text.trim() && !images.length) return;
  const parts = images.map(url => ({type: "image_url", image_url: {url}}));
  const added = [{role: "user", content: parts.length ? [...parts, {type: "text", text}] : text}];
  const body = requestWith(added);
  if (!body) return;
  setDraft({text: "", images: []});
  converse(added, body);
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
$("stop").onclick = () => running?.controller.abort();
document.onkeydown = event => {
  if (event.key === "Escape" && !event.isComposing) running?.controller.abort();
};
$("clear").onclick = () => {
  running?.controller.abort();
  running = null;
  turns = [];
  $("log").replaceChildren();
  showProblem("");
  showRunning();
  $("message").focus();
  save();
};
$("chat").addEventListener("input", saveSoon);
// A phone may discard a hidden tab without any later event.
document.addEventListener("visibilitychange", save);
addEventListener("pagehide", save);

const savedChat = stored.chat();
if (savedChat) restore(savedChat);
showRunning();
