// The fields under Settings: what each allows, and the request fields that they become.

// Its message is already shown at the field.
class SettingError extends Error {}

const isWhole = (value, least) => Number.isSafeInteger(value) && value >= least;

// A phone's keypad may offer only a comma for the decimal point.
const decimal = text => Number(text.replace(",", "."));

function numberSetting(parse, allows, complaint) {
  return text => {
    if (!allows(parse(text))) throw new SettingError(complaint);
    return parse(text);
  };
}

function readTools(text) {
  let tools;
  try {
    tools = [JSON.parse(text)].flat();
  } catch (error) {
    throw new SettingError(`The tools are not valid JSON: ${error.message}`);
  }
  if (!tools.every(tool => tool?.type)) {
    throw new SettingError('Each tool must look like {"type": "function", "function": {"name": "weather"}}.');
  }
  return tools;
}

// Each takes the text of a field that is not blank, and returns the request field of that name.
const SETTING_READERS = {
  temperature: numberSetting(decimal, value => value >= 0 && value <= 1e6,
    "Temperature must be a number from 0 to 1,000,000."),
  top_p: numberSetting(decimal, value => value > 0 && value <= 1,
    "Top p must be a number above 0 and at most 1."),
  top_k: numberSetting(Number, value => isWhole(value, -1),
    "Top k must be a whole number, or 0 for no limit."),
  max_tokens: numberSetting(Number, value => isWhole(value, 1),
    "Max tokens must be a whole number, 1 or more."),
  seed: numberSetting(Number, Number.isSafeInteger,
    "Seed must be a whole number of up to 15 digits."),
  tools: readTools,
};

const settingFields = $("settings").elements;

function showSettingProblem(name, message) {
  $(`${name}-problem`).textContent = message;
  settingFields[name].ariaInvalid = String(Boolean(message));
}

function revealSetting(name) {
  $("settings").closest("details").open = true;
  settingFields[name].focus();
}

// Returns the setting's value, undefined if it is blank, or a SettingError.
function checkSetting(name) {
  const text = settingFields[name].value.trim();
  try {
    showSettingProblem(name, "");
    return text ? SETTING_READERS[name](text) : undefined;
  } catch (error) {
    showSettingProblem(name, error.message);
    return error;
  }
}

// Returns the request for these messages. If a setting is wrong, it shows which and returns null.
function chatRequest(messages) {
  const values = Object.keys(SETTING_READERS).map(name => [name, checkSetting(name)]);
  const wrong = values.find(([, value]) => value instanceof SettingError);
  if (wrong) {
    revealSetting(wrong[0]);
    return null;
  }
  const {system, thinking} = settingTexts();
  return {
    messages: system.trim() ? [{role: "system", content: system}, ...messages] : messages,
    stream: true,
    stream_options: {include_usage: true, continuous_usage_stats: true},
    chat_template_kwargs: thinking ? {enable_thinking: thinking === "on"} : undefined,
    ...Object.fromEntries(values),
  };
}

function settingTexts() {
  return Object.fromEntries(new FormData($("settings")));
}

function restoreSettings(texts) {
  for (const field of settingFields) field.value = texts[field.name] ?? "";
  Object.keys(SETTING_READERS).forEach(checkSetting);
}

$("settings").onsubmit = event => event.preventDefault();
for (const name of Object.keys(SETTING_READERS)) {
  const field = settingFields[name];
  // Half a value, such as the 0 of 0.9, is no mistake, so the check waits for a pause in the typing.
  // It does not wait for the focus to leave: the message would then move a button in mid-click.
  let pause;
  field.oninput = () => {
    clearTimeout(pause);
    pause = setTimeout(() => checkSetting(name), 600);
  };
}
