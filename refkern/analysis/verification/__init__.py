"""`check`: verify a runtime's tensors op by op, and diagnose each failure.

One input takes this path:

1. `samples` and `generated_inputs` choose the inputs. `runtime_verifier` calls `sample_verifier.verify_sample` once
   for each step of each, with the `state` of the step before.
2. `collection` gets every intermediate tensor from the `runner`, which owns the loaded model and the runtime's session.
   `external_capture` reads them from a file instead.
3. `graph_verifier` and `node_verifier` compare each op's output with the reference, on the runtime's own operands.
   If `reduced_precision` explains the wrong products, as TF32 does, they do so again in that arithmetic.
4. `unmodified_model` verifies the model as the user runs it, since exposing its tensors prevents fusions.
   `repeatability` verifies its second run.
5. `diagnosis` turns each failure into one of the `findings`, with `causes`, `workarounds` and an attribution.
6. `results` keeps each fault's worst sample for the `report`, and `reproducer` writes each fault to a directory.
"""
