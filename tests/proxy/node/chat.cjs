// Usage: node chat.cjs anthropic|openai MODEL SYSTEM. Two streamed turns, printed as JSON.
const { Anthropic } = require("@anthropic-ai/sdk");
const { OpenAI } = require("openai");

const [sdk, model, system] = process.argv.slice(2);
const common = { model, max_tokens: 8, temperature: 0 };

const answer = {
  anthropic: (messages) =>
    new Anthropic().messages.stream({ ...common, system, messages }).finalText(),
  openai: (messages) =>
    new OpenAI().chat.completions
      .stream({ ...common, messages: [{ role: "system", content: system }, ...messages] })
      .finalContent(),
};

(async () => {
  const messages = [];
  for (const content of ["Name a colour.", "Name another."]) {
    messages.push({ role: "user", content });
    messages.push({ role: "assistant", content: await answer[sdk](messages) });
  }
  console.log(JSON.stringify([messages[1].content, messages[3].content]));
})();
