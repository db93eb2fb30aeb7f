# WanGP's two Ming text encoders, whose language model and image tower are the same.
sources:
  design: BailingMM2-Ming-Image/BailingMM2-Ming-Image_{variant}.safetensors
  layer: BailingMM2-Ming-Image-Layer/BailingMM2-Ming-Image-Layer_{variant}.safetensors
groups:
  core:
    prefixes: [model.]
    shared: true
    path: BailingMM2-Ming-Image/BailingMM2-Ming-Image-Core_{variant}.safetensors
    metadata: {ming_component: core}
  vision:
    prefixes: [vision., linear_proj.]
    shared: true
    path: ming_image_shared/vision_encoder_{variant}.safetensors
    metadata: {ming_component: vision}
  conditioning:
    path:
      design: ming_image/conditioning_{variant}.safetensors
      layer: ming_image_layer/conditioning_{variant}.safetensors
    metadata: {ming_component: conditioning}
