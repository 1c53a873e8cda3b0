"""Convert a Keras detector to float32 TFLite, and to int8 before and after a fix."""

from pathlib import Path

import keras
import numpy as np
import tensorflow as tf


def convert_model(model, path, calibration_images=None):
    converter = tf.lite.TFLiteConverter.from_keras_model(model)
    if calibration_images is not None:
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        converter.representative_dataset = lambda: ([image] for image in calibration_images)
    Path(path).write_bytes(converter.convert())


keras.utils.set_random_seed(0)
images = np.random.default_rng(0).random((16, 1, 8, 8, 3), np.float32)
np.save("images.npy", images)

image = keras.Input((8, 8, 3), batch_size=1, name="image")
features = keras.layers.Conv2D(8, 3, activation="relu")(image)
boxes = keras.layers.Rescaling(640)(keras.layers.Conv2D(4, 1, activation="sigmoid")(features))  # In pixels.
scores = keras.layers.Conv2D(3, 1, activation="sigmoid")(features)

detector = keras.Model(image, keras.layers.Concatenate()([boxes, scores]))
convert_model(detector, "float.tflite")
convert_model(detector, "int8.tflite", images)

fixed_detector = keras.Model(image, [boxes, scores])
convert_model(fixed_detector, "float_fixed.tflite")
convert_model(fixed_detector, "int8_fixed.tflite", images)
