// Answers an exported model's own questions, with no Python: node decide.js FOLDER TEXT...
// It takes the models that read the text alone with an encoder, as those made from a table do.
import { createHash } from "node:crypto";
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { Tokenizer } from "@huggingface/tokenizers";

process.env.ORT_DISABLE_TELEMETRY = "1"; // it is read as the library loads
const { InferenceSession, Tensor } = await import("onnxruntime-node");

const [folder, ...texts] = process.argv.slice(2);
const read = (name) => JSON.parse(readFileSync(join(folder, name), "utf8"));
const [spec, graph, vocabulary] = ["zoo.json", "graph.json", "tokenizer.json"].map(read);
const { prompt } = spec;
const isPlain = JSON.stringify(graph.windows) === "[null]" && !graph.has_bias && !graph.causal && !spec.vision;
if (prompt.layout !== "separate" || !isPlain || !Object.keys(prompt.stored).length) {
  throw new Error("this example needs the layout `separate`, stored questions, and a text encoder such as MiniLM");
}
// With no special tokens, a "[SEP]" in a user's text stays text.
const added_tokens = vocabulary.added_tokens.filter((token) => !token.special);
const tokenizer = new Tokenizer({ ...vocabulary, added_tokens }, {});
const session = await InferenceSession.create(join(folder, "model.onnx"));

const ints = (values, shape) => new Tensor("int64", BigInt64Array.from(values, BigInt), shape);
const floats = (values, shape) => new Tensor("float32", Float32Array.from(values), shape);
const encode = (text) => tokenizer.encode(text, { add_special_tokens: false }).ids;

/** The logits of all the stored questions' options. plugins/graph.py describes each input. */
async function classLogits(text) {
  const prefix = encode(prompt.prefix.trimEnd());
  const words = encode((prefix.length ? " " : "") + text.normalize().trim());
  const ids = [...prompt.start_ids, ...prefix, ...(words.length ? words : encode("?")), ...prompt.end_ids];
  const count = ids.length;
  if (count > Math.min(prompt.window, graph.longest_whole)) {
    throw new Error(`${count} tokens are more than this example reads; \`zoo serve\` reads a long text in pieces`);
  }
  const all = [...ids.keys()];
  const weight = { mean: () => 1 / count, first: (at) => at === 0, last: (at) => at === count - 1 }[prompt.query];
  const inputs = {
    ids: ints(ids, [count]),
    positions: ints(all, [count]),
    queries: ints(all, [1, 1, count]),
    keys: ints(all, [1, count]),
    blocks: ints([0, count], [2]),
    mask: new Tensor("bool", new Uint8Array(count * count).fill(1), [1, count, count]),
    places: ints(all, [count]),
    pooling: floats(all.map(weight), [1, count]),
    known: floats(Array(graph.width).fill(0), [1, graph.width]),
    reads: floats([1, 0], [1, 2]),
    options: ints([0], [1]),
    owners: ints([0], [1]),
  };
  return (await session.run(inputs)).class_logits.data;
}

/** JSON as Python writes it with sorted keys. Its hash is a question's key in `prompt.stored`. */
function canonical(value) {
  const escape = (letter) => "\\u" + letter.charCodeAt(0).toString(16).padStart(4, "0");
  if (Array.isArray(value)) return `[${value.map(canonical).join(", ")}]`;
  if (value === null || typeof value !== "object") return JSON.stringify(value).replace(/[^ -~]/g, escape);
  return `{${sorted(Object.keys(value)).map((key) => `${canonical(key)}: ${canonical(value[key])}`).join(", ")}}`;
}

const sorted = (names) => [...names].sort((a, b) => Buffer.compare(Buffer.from(a), Buffer.from(b)));

function answer(name, question, logits) {
  const { type, criteria } = question;
  const names = type === "noul" ? ["false", "true"] : Object.keys(criteria);
  const options = type === "choice" ? sorted(names) : names;
  const first = prompt.stored[createHash("sha256").update(canonical(question)).digest("hex").slice(0, 32)];
  const own = [...logits.slice(first, first + options.length)];
  const top = own.indexOf(Math.max(...own));
  const odds = own.map((logit) => Math.exp((logit - own[top]) / (spec.temperatures[type] ?? 1)));
  const total = odds.reduce((sum, next) => sum + next);
  return {
    value: type === "choice" ? options[top] : (spec.table?.labels[name]?.values ?? options)[top],
    probabilities: Object.fromEntries(options.map((option, at) => [option, odds[at] / total])),
    needs_review: !(Number((1 / total).toFixed(6)) >= spec.thresholds[name]),
  };
}

for (const text of texts) {
  const logits = await classLogits(text);
  const answers = Object.entries(spec.questions).map(([name, asked]) => [name, answer(name, asked, logits)]);
  console.log(JSON.stringify(Object.fromEntries(answers)));
}
