// How the turns of the conversation are shown. storage.js describes a turn.

function userView({content}) {
  const parts = Array.isArray(content) ? content : [{type: "text", text: content}];
  return element("article", {className: "user"}, ...parts.map(part => part.type === "text"
    ? element("div", {className: "text"}, part.text)
    : element("img", {src: part.image_url.url, alt: "Your image"})));
}

// Shows an assistant's turn, whether it is growing or has come from storage.
class ReplyView {
  #thought = element("div", {className: "markdown"});
  #reasoning = element("details", {className: "reasoning", open: true},
    element("summary", {}, "Reasoning"), this.#thought);
  #answer = element("div", {className: "markdown answer"});
  #calls = element("form");
  #facts = element("small");
  #copy = element("button", {type: "button", className: "copy", ariaLabel: "Copy the reply"}, "Copy");
  root = element("article", {className: "assistant"},
    this.#reasoning, this.#answer, this.#calls, element("div", {className: "bar"}, this.#facts, this.#copy));

  constructor(turn) {
    this.turn = turn;
    this.root.onclick = ({target}) => {
      if (target === this.#copy) copy(turn.message.content, target);
      else if (target.matches(".code .copy")) copy(target.closest(".code").querySelector("code").textContent, target);
    };
    this.update();
  }

  update() {
    const {message: {reasoning = "", content, tool_calls: calls = []}, facts, failure} = this.turn;
    this.#reasoning.hidden = !reasoning;
    showMarkdown(this.#thought, reasoning);
    showMarkdown(this.#answer, content);
    this.#calls.replaceChildren(...calls.map(({function: call}) => element("div", {className: "call"},
      element("pre", {}, element("b", {}, call.name), " ", call.arguments))));
    this.#facts.replaceChildren(facts, failure ? element("span", {className: "problem"}, ` · cut short. ${failure}`) : "");
    this.#copy.hidden = !(content && facts);
  }

  // The page runs no tool. The user types what each would have returned, and `send` gets that.
  askForResults(send) {
    const {message: {tool_calls: calls}, results} = this.turn;
    calls.forEach((call, index) => this.#calls.children[index].append(element("input", {
      ariaLabel: `Result of ${call.function.name}`,
      placeholder: "Its result",
      value: results[index],
      oninput: ({target}) => { results[index] = target.value; },
    })));
    this.#calls.append(element("div", {className: "row"}, element("button", {className: "results"}, "Send results")));
    this.#calls.onsubmit = event => {
      event.preventDefault();
      send(calls.map((call, index) => ({role: "tool", tool_call_id: call.id, content: results[index]})));
    };
  }
}

// Builds an assistant's turn from the chunks of its stream.
class Reply {
  turn = {message: {role: "assistant", content: ""}, facts: "Waiting for the first token…"};
  #began = performance.now();  // These times are in milliseconds.
  #firstTokenAt = null;
  #lastTokenAt = null;
  #usage = {completion_tokens: 0};
  #finishReason = null;

  get hasBegun() {
    return this.#firstTokenAt !== null;
  }

  add({choices: [choice], usage}) {
    this.#usage = usage ?? this.#usage;
    if (!choice || choice.delta.role) return;
    const {content, reasoning, tool_calls: calls = []} = choice.delta;
    const {message} = this.turn;
    this.#lastTokenAt = performance.now();
    this.#firstTokenAt ??= this.#lastTokenAt;
    this.#finishReason = choice.finish_reason;
    this.turn.facts = "";
    if (reasoning) message.reasoning = (message.reasoning ?? "") + reasoning;
    if (content) message.content += content;
    for (const {index, id, function: {name, arguments: piece = ""}} of calls) {
      if (name) (message.tool_calls ??= [])[index] = {id, type: "function", function: {name, arguments: ""}};
      message.tool_calls[index].function.arguments += piece;
    }
  }

  // Returns the turn as it would stand if it ended now. `failure` says why, unless the user did it.
  ended(failure) {
    const {completion_tokens: tokens, prompt_tokens: prompt, prompt_tokens_details: details} = this.#usage;
    const seconds = (this.#lastTokenAt - this.#firstTokenAt) / 1000;
    const reason = this.#finishReason;
    const facts = [
      `${tokens} token${tokens === 1 ? "" : "s"}`,
      seconds > 0 && `${((tokens - 1) / seconds).toFixed(1)} tokens/s`,
      `first after ${((this.#firstTokenAt - this.#began) / 1000).toFixed(2)} s`,
      details?.cached_tokens && `${details.cached_tokens} of ${prompt} prompt tokens cached`,
      reason === "length" && "cut at the token limit",
      !reason && !failure && "stopped",
    ];
    return {
      message: this.turn.message,
      facts: facts.filter(Boolean).join(" · "),
      failure: reason ? undefined : failure,
      results: reason === "tool_calls" ? this.turn.message.tool_calls.map(() => "") : undefined,
    };
  }
}

// navigator.clipboard exists only on https and localhost, and a server on a LAN is neither.
function copy(text, button) {
  const supply = event => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  // Safari copies only while something is selected.
  getSelection().selectAllChildren(button);
  document.addEventListener("copy", supply);
  const copied = document.execCommand("copy");
  document.removeEventListener("copy", supply);
  getSelection().removeAllRanges();
  button.textContent = copied ? "Copied" : "Not copied";
  setTimeout(() => { button.textContent = "Copy"; }, 1500);
}
