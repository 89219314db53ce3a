// Usage: node conversation.cjs anthropic|chat|responses MODEL
// A streamed conversation that calls a tool until the model stops. Clients are given no options,
// so their addresses and keys come from the environment.
const { Anthropic } = require("@anthropic-ai/sdk");
const { OpenAI } = require("openai");

const [api, model] = process.argv.slice(2);
const rules = "Look up the weather before you answer. ".repeat(600);
const parameters = { type: "object", properties: { city: { type: "string" } } };
const history = [{ role: "user", content: "Where is it warm?" }];
const seen = { cities: [], text: "", cached: [] };

function weather({ city }) {
  seen.cities.push(city);
  return `It is 21 degrees in ${city}.`;
}

const turns = {
  async anthropic() {
    const tools = [{ name: "weather", input_schema: parameters }];
    const reply = await new Anthropic().messages
      .stream({ model, max_tokens: 200, system: rules, tools, messages: history })
      .on("text", (text) => (seen.text += text))
      .finalMessage();
    seen.cached.push(reply.usage.cache_read_input_tokens);
    const results = reply.content
      .filter((block) => block.type === "tool_use")
      .map(({ id, input }) => ({ type: "tool_result", tool_use_id: id, content: weather(input) }));
    history.push({ role: "assistant", content: reply.content }, { role: "user", content: results });
    return results.length;
  },

  async chat() {
    const tools = [{ type: "function", function: { name: "weather", parameters } }];
    const messages = [{ role: "system", content: rules }, ...history];
    const reply = await new OpenAI().chat.completions
      .stream({ model, tools, messages })
      // As most programs do. It throws if a usage chunk that was not asked for gets through.
      .on("chunk", (chunk) => (seen.text += chunk.choices[0].delta.content ?? ""))
      .finalMessage();
    const results = (reply.tool_calls ?? []).map((call) => ({
      role: "tool",
      tool_call_id: call.id,
      content: weather(JSON.parse(call.function.arguments)),
    }));
    history.push(reply, ...results);
    return results.length;
  },

  async responses() {
    const tools = [{ type: "function", name: "weather", parameters }];
    const reply = await new OpenAI().responses
      .stream({ model, instructions: rules, tools, input: history })
      .on("response.output_text.delta", (event) => (seen.text += event.delta))
      .finalResponse();
    seen.cached.push(reply.usage.input_tokens_details.cached_tokens);
    const calls = reply.output.filter((item) => item.type === "function_call");
    for (const { type, call_id, name, arguments: json } of calls) {
      const output = weather(JSON.parse(json));
      history.push({ type, call_id, name, arguments: json });
      history.push({ type: "function_call_output", call_id, output });
    }
    return calls.length;
  },
};

(async () => {
  while (await turns[api]());
  console.log(JSON.stringify(seen));
})();
