# Higher accuracy, at about ten times the encoding time.
encoder:
  name: vit_large_patch14_dinov2.lvd142m
  image_size: 224
training:
  minutes: 30
  warmup_steps: 3000
  gradient_norm: 1.0
  weight_average: 0.998
  head:
    shrinkage: 4 # Stronger regularization keeps the whitening of this larger feature from overfitting.
  augment:
    views: 0
  stage2:
    learning_rate: 0.001
