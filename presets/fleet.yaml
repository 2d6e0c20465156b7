# Two hosts and a cloud key. Give every machine this same file: each runs the servers that name it.
# A laptop runs none, and gains failover. docs/configuration.md explains every setting.

listen: 0.0.0.0:2000
api_keys_file: keys                    # one key a line, the same on all hosts; peers use the first
llama_server: llama-server             # a server may name its own, such as a Vulkan or a CPU build
hub_cache: ~/.cache/huggingface/hub    # where the weights really are; `llamasup pull` fills it

hosts:
  beast: http://beast:2000
  athena: http://athena:2000

pause:
  linger: 60s                          # background CPU work stays frozen this long after an interactive GPU request
  patience: 30m                        # after this long without progress it may use the gaps between requests

failover:
  heartbeat: 1s
  recover_after: 30s                   # how long beast must be back before it gets its traffic again

servers:
  mi25:                                # 16 GiB: editing, agent loops and chat, one model at a time
    host: beast
    device: gpu
    port: 2001
    presets: beast-gpu.ini
    hf_cache: ~/.cache/hf-gpu
    vram_reserve: 1GiB
  xeon:                                # planning and batches, from system RAM
    host: beast
    device: cpu
    port: 2002
    presets: beast-cpu.ini
    hf_cache: ~/.cache/hf-cpu
  rx5500:                              # 8 GiB: completion
    host: athena
    device: gpu
    presets: athena-gpu.ini
  spare:                               # serves only while beast cannot
    host: athena
    device: cpu
    presets: athena-cpu.ini
    standby_for: beast
    idle_unload: 10m
  deepseek:
    url: https://api.deepseek.com/v1
    keys_env: DEEPSEEK_API_KEY

pools:
  coder14:                             # named like the model, so that its clients gain failover unchanged
    use: [mi25/coder14, spare/coder32]
  complete:                            # editor plugins send no model, and must not hold background work back
    use: [rx5500/coder3]
    linger: 0s
    default_for: [/infill, /completion]
  plan:                                # an agent waits for this, so it thaws the 120B
    use: ["xeon/unsloth/gpt-oss-120b-GGUF:Q4_K_XL", spare/r1-32b-fallback]
    priority: interactive
  hardest:                             # the only way that a prompt leaves the house
    use: [deepseek/deepseek-flash]
    allow_cloud: true
