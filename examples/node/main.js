// Splits a text into tokens, encodes a chat, and streams ids back into text.
//
// Start `tokend serve`, then run: npm install && node main.js "Hello world"

import { call, connect } from "./tokend.js";

const text = process.argv[2] ?? "Hello world";
const client = connect(process.env.TOKEND_ADDRESS ?? "127.0.0.1:50051");

try {
  // UTF-16 offsets index a JavaScript string. Tokens that share a character each get all of it.
  const options = { addSpecialTokens: false, offsets: "OFFSET_UNIT_UTF16" };
  const { ids, offsets } = await call(client, "Encode", { text, options });
  console.log(JSON.stringify(ids.map((id, i) => [id, text.slice(offsets[2 * i], offsets[2 * i + 1])])));

  const messages = [{ role: "user", content: text }];
  const { encoding: prompt } = await call(client, "EncodeChat", { messages });
  console.log(`The prompt has ${prompt.count} ids.`);

  // The text's own ids stand in for those that an engine would generate.
  const stream = client.DecodeStream();
  stream.write({ open: [{ sequence: 1 }], prefill: [{ sequence: 1, ids: prompt.ids }] });
  for (const id of ids) stream.write({ sequences: [1], ids: [id] });
  stream.end({ finish: [1] });
  for await (const { texts, updates } of stream) {
    const failed = updates.find((update) => update.error);
    if (failed) throw new Error(failed.error.message);
    process.stdout.write([...texts, ...updates.map((update) => update.flushed)].join(""));
  }
  console.log();
} catch (error) {
  console.error(error.message);
  process.exitCode = 1;
} finally {
  client.close();
}
