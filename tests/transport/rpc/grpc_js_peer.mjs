// Calls a server with grpc-js, and prints what it saw as JSON. test_node.py judges it.

import { once } from "node:events";
import net from "node:net";
import { call, connect } from "../../../examples/node/tokend.js";

const [address, text, repeats] = process.argv.slice(2);
const long = text.repeat(Number(repeats));
const client = connect(address);
const failure = (promise) => promise.then(() => null, ({ code, details }) => [code, details]);
const seen = {};

seen.utf16 = await call(client, "Encode", { text, options: { offsets: "OFFSET_UNIT_UTF16" } });
const { ids } = seen.utf16;
seen.concurrent = await Promise.all(
  Array.from({ length: 300 }, async (_, i) => (await call(client, "Encode", { text: `${i}` })).ids),
);
const longIds = (await call(client, "Encode", { text: long })).ids;
seen.long = [longIds.length, (await call(client, "Decode", { ids: longIds })).text === long];
seen.notFound = await failure(call(client, "Encode", { text, model: "é 100%" }));

const idle = client.DecodeStream({ deadline: Date.now() + 300 });
idle.write({ open: [{ sequence: 1 }] });
seen.idleDeadline = await failure(idle.toArray());
seen.unaryDeadline = await failure(call(client, "Encode", { text: long }, 1));

const encoder = client.EncodeStream();
const chat = { messages: [{ role: "user", content: text }] };
encoder.write({ requests: [{ tag: 1, encode: { text } }, { tag: 2, encode: { model: "other" } }] });
encoder.end({ requests: [{ tag: 3, chat }] });
const answers = (await encoder.toArray()).flatMap((message) => message.responses);
seen.encodeStream = Object.fromEntries(
  answers.map((each) => [each.tag, each.error?.code ?? (each.encode ?? each.chat.encoding).ids]),
);

// Each id goes to a new stream, so every step resumes from a checkpoint, also inside a character.
let checkpoint;
seen.resumed = "";
for (const [index, id] of ids.entries()) {
  const decoder = client.DecodeStream();
  const finish = index === ids.length - 1 ? [7] : [];
  decoder.end({ open: [{ sequence: 7, checkpoint }], sequences: [7], ids: [id], finish });
  const [{ texts, updates }] = await decoder.toArray();
  seen.resumed += texts[0] + updates[0].flushed;
  checkpoint = updates[0].checkpoint;
}
client.close();

// A relay counts the bytes, to show that the request really was compressed.
let sent = 0;
const relay = net.createServer((socket) => {
  const [host, port] = address.split(":");
  socket.on("data", (data) => (sent += data.length));
  socket.pipe(net.connect(Number(port), host)).pipe(socket);
});
await once(relay.listen(0, "127.0.0.1"), "listening");
const gzip = connect(`127.0.0.1:${relay.address().port}`, { "grpc.default_compression_algorithm": 2 });
seen.gzip = [(await call(gzip, "Encode", { text: long, options: { countOnly: true } })).count, sent];

process.stdout.write(JSON.stringify(seen), () => process.exit());
