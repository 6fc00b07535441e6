// Pools one image twice: with a descriptor, and with a Caffe layer. Then prints an error.
import { ConnectError, createClient } from "@connectrpc/connect";
import { createGrpcTransport } from "@connectrpc/connect-node";

import { DataType, Layout, PoolService, Reduction } from "./generated/poolserve/v1/pooling_pb.js";

const address = process.argv[2] ?? "localhost:50051";
const transport = createGrpcTransport({ baseUrl: `http://${address}`, defaultTimeoutMs: 10_000 });
const client = createClient(PoolService, transport);

const image = Float32Array.from({ length: 16 }, (_, index) => index);

async function poolImage(rules) {
  const response = await client.pool({
    data: new Uint8Array(image.buffer),
    shape: [1n, 1n, 4n, 4n],
    dtype: DataType.FLOAT32,
    rules,
  });
  // The copy aligns the bytes, which a Float32Array needs.
  const values = new Float32Array(Uint8Array.from(response.data).buffer);
  return `shape ${response.shape.join("x")}, values ${values.join(" ")}`;
}

const createMaxPooling = (window) => ({
  case: "pooling",
  value: { reduction: Reduction.MAX, layout: Layout.NCHW, window },
});
const caffeLayer = {
  case: "layer",
  value: { system: "caffe", op: "Pooling", params: { pool: "AVE", kernel_size: 3, stride: 2 } },
};

console.log("max:", await poolImage(createMaxPooling([2n, 2n])));
console.log("caffe:", await poolImage(caffeLayer));
try {
  await poolImage(createMaxPooling([9n, 9n]));
} catch (error) {
  const { metadata } = ConnectError.from(error);
  console.log("error:", metadata.get("poolserve-error-kind"), metadata.get("poolserve-error-field"));
}
