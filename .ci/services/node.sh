# Node with the official Anthropic and OpenAI SDKs. Exports TEST_NODE and TEST_NODE_MODULES.
NODE_VERSION=22.22
NODE_ANTHROPIC=1.25.0
NODE_OPENAI=6.49.0

node_home="$CACHE/nodejs-$NODE_VERSION"
node_sdks="node-anthropic-$NODE_ANTHROPIC-openai-$NODE_OPENAI"

install_node_sdks() {
    PATH="$node_home/bin:$PATH" npm install --prefix "$1" --loglevel=error \
        --ignore-scripts --no-audit --no-fund --no-package-lock --no-update-notifier \
        "@anthropic-ai/sdk@$NODE_ANTHROPIC" "openai@$NODE_OPENAI"
}

cached "nodejs-$NODE_VERSION" conda_env "nodejs=$NODE_VERSION"
cached "$node_sdks" install_node_sdks

export TEST_NODE="$node_home/bin/node"
export TEST_NODE_MODULES="$CACHE/$node_sdks/node_modules"
