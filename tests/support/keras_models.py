"""Small Keras networks that several tests share."""

import keras
from keras import layers


def build_convolutional_model():
    x = keras.Input([12, 12, 3], name="image")
    y = layers.BatchNormalization()(layers.Conv2D(4, 3, 2)(layers.ZeroPadding2D()(layers.Rescaling(0.5)(x))))
    y = layers.DepthwiseConv2D(3, padding="same", activation="swish")(layers.ReLU(6.0)(y))
    y = layers.SeparableConv2D(4, 2, dilation_rate=2, activation="hard_sigmoid")(layers.Dropout(0.5)(y))
    y = layers.UpSampling2D(interpolation="bilinear")(layers.Conv2DTranspose(4, 3, 2)(layers.MaxPooling2D()(y)))
    pooled = layers.GlobalAveragePooling2D(name="pooled")(layers.GroupNormalization(2)(y))
    return keras.Model(x, [layers.Dense(3, "softmax", name="classes")(pooled), pooled])


def build_recurrent_model():
    return keras.Sequential(
        [
            keras.Input([5], dtype="int32"),
            layers.Embedding(2, 4, mask_zero=True),
            layers.Bidirectional(layers.LSTM(3, return_sequences=True)),
            layers.GRU(3),
        ]
    )


def build_attention_model():
    x, memory = keras.Input([5, 8], name="query"), keras.Input([5, 8], name="memory")
    y = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 4)(x, memory, use_causal_mask=True))
    return keras.Model({"query": x, "memory": memory}, {"result": layers.Dense(4, "gelu")(layers.Conv1D(4, 2)(y))})
