"""A refkern driver for onnxruntime-web's WebAssembly backend, under Node.js 26.

    npm install onnxruntime-web
    refkern check model.onnx --driver onnxruntime_web_driver.py

Node looks for the package from the current directory upwards, and then in NODE_PATH.
"""

import base64
import json
import os
import subprocess

import numpy as np

FORMATS = ["onnx"]

# One process serves every run, with one line of JSON per request and per reply.
SERVER = """
// Exit with the parent, even while a kernel blocks the main thread.
const watchdog = `setInterval(() => process.ppid === ${process.ppid} || process.kill(process.pid, "SIGKILL"), 500)`;
new (require("node:worker_threads").Worker)(watchdog, { eval: true }).unref();

const reply = (message) => process.stdout.write(JSON.stringify(message) + "\\n");
console.log = console.error;
const ort = require("onnxruntime-web");
ort.env.wasm.numThreads = 1;
const ARRAY_TYPES = {
  float16: Float16Array, float32: Float32Array, float64: Float64Array, bool: Uint8Array,
  int8: Int8Array, int16: Int16Array, int32: Int32Array, int64: BigInt64Array,
  uint8: Uint8Array, uint16: Uint16Array, uint32: Uint32Array, uint64: BigUint64Array,
};

function getArrayType(type) {
  if (!(type in ARRAY_TYPES)) throw new Error(`this driver does not support ${type} tensors`);
  return ARRAY_TYPES[type];
}
const decodeTensor = ({ type, dims, data }) =>
  new ort.Tensor(type, new (getArrayType(type))(Uint8Array.fromBase64(data).buffer), dims);
function encodeTensor({ type, dims, data }) {
  getArrayType(type);
  return { type, dims, data: new Uint8Array(data.buffer, data.byteOffset, data.byteLength).toBase64() };
}
const mapValues = (object, convert) =>
  Object.fromEntries(Object.entries(object).map(([name, value]) => [name, convert(value)]));

async function runModel({ model, inputs, outputs }) {
  const session = await ort.InferenceSession.create(require("node:fs").readFileSync(model));
  try {
    return { outputs: mapValues(await session.run(mapValues(inputs, decodeTensor), outputs), encodeTensor) };
  } finally {
    await session.release();
  }
}

(async () => {
  reply({ version: ort.env.versions.web });
  for await (const line of require("node:readline").createInterface({ input: process.stdin })) {
    reply(await runModel(JSON.parse(line)).catch((error) => {
      if (error instanceof WebAssembly.RuntimeError) process.exit(1);  // A trap is a crash, not a refusal.
      return { error: String(error.message ?? error) };
    }));
  }
})();
"""

node = subprocess.Popen(["node", "--eval", SERVER], stdin=subprocess.PIPE, stdout=subprocess.PIPE, encoding="utf-8")
if not (greeting := node.stdout.readline()):
    raise ImportError("Node cannot load onnxruntime-web. Run `npm install onnxruntime-web` in the current directory")


def version():
    return f"onnxruntime-web {json.loads(greeting)['version']}"


def run(model_path, inputs, outputs, options):
    tensors = {name: encode_tensor(x) for name, x in inputs.items()}
    print(json.dumps({"model": model_path, "inputs": tensors, "outputs": outputs}), file=node.stdin, flush=True)
    if not (line := node.stdout.readline()):
        os._exit(node.wait())  # Node died. refkern reports a driver that exits as a crash, and restarts it.
    if "error" in (reply := json.loads(line)):
        raise RuntimeError(reply["error"])
    return {name: decode_tensor(**tensor) for name, tensor in reply["outputs"].items()}


def encode_tensor(x):
    return {"type": x.dtype.name, "dims": x.shape, "data": base64.b64encode(x.tobytes()).decode()}


def decode_tensor(type, dims, data):
    return np.frombuffer(base64.b64decode(data), type).reshape(dims)
