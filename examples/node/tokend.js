// A tokend client, made from the proto at start-up.

import { fileURLToPath } from "node:url";
import grpc from "@grpc/grpc-js";
import protoLoader from "@grpc/proto-loader";

const proto = fileURLToPath(new URL("../../proto/tokend/v1/tokenizer.proto", import.meta.url));
const definition = protoLoader.loadSync(proto, { defaults: true, longs: Number, oneofs: true });
const { Tokenizer } = grpc.loadPackageDefinition(definition).tokend.v1;

export function connect(address, options = {}) {
  return new Tokenizer(address, grpc.credentials.createInsecure(), {
    // gRPC's default of 4 MB would refuse a reply of a million ids.
    "grpc.max_receive_message_length": -1,
    ...options,
  });
}

// A unary call as a promise. An error has the gRPC status in `code`, and the cause in `details`.
export function call(client, method, request, timeoutMs = 30_000) {
  return new Promise((resolve, reject) => {
    const options = { deadline: Date.now() + timeoutMs };
    client[method](request, options, (error, reply) => (error ? reject(error) : resolve(reply)));
  });
}
