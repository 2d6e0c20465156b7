listen: @LISTEN@
llama_server: @LLAMA_SERVER@
state_dir: state
hub_cache: hub
api_keys_file: keys
servers:
  gpu:
    device: gpu
    require_gpu: false
    env:
      GGML_VK_VISIBLE_DEVICES: ''
      CUDA_VISIBLE_DEVICES: '-1'
    presets: gpu.ini
  up:
    url: @UPSTREAM@
    private: true
pools:
  day:
    use:
    - gpu/b
  night:
    use:
    - up/m
