# A federation on one machine: a server on the loopback interface, two sites and an admin, under mutual TLS.
#
#   NVFLARE_POC_WORKSPACE="$PWD/workspace/poc" nvflare poc prepare -i poc_workspace/project.yml
#
# Keep the workspace apart from this file: it holds private keys, and `prepare --force` deletes all of it.
api_version: 3
name: tensor_stream
description: A local federation that accepts nvflare-tensor-stream jobs
connection_security: mtls

participants:
  # A server with any other name listens on every interface.
  - name: localhost
    type: server
    org: example
    fed_learn_port: 8002
    admin_port: 8002
  - name: site-1
    type: client
    org: example
  - name: site-2
    type: client
    org: example
  - name: admin@example.com
    type: admin
    org: example
    role: project_admin

builders:
  - path: nvflare.lighter.impl.workspace.WorkspaceBuilder
  - path: nvflare.lighter.impl.static_file.StaticFileBuilder
    args:
      config_folder: config
  - path: nvflare_tensor_stream.AllowListBuilder
    args:
      # NVFlare's own list lacks these two, and most PyTorch jobs need them.
      extra:
        - nvflare.app_common.executors.client_api_executor.ClientAPIExecutor
        - nvflare.app_opt.pt.file_model_persistor.PTFileModelPersistor
  - path: nvflare.lighter.impl.cert.CertBuilder
  - path: nvflare.lighter.impl.signature.SignatureBuilder
