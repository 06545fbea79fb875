# shellcheck shell=bash
# Writing a container image without an engine or a registry.

# write_image FILE NAME ENTRYPOINT LAYER.tar...: an OCI archive.
# shellcheck disable=SC2154 # common.sh sets the architecture.
write_image() (
    local file=$1 name=$2 entrypoint=$3 layer descriptors=() digests=() oci=application/vnd.oci.image IFS=,
    folder=$(mktemp -d)
    trap 'rm -rf "$folder"' EXIT
    mkdir -p "$folder"/image/blobs/sha256
    add_blob() { # FILE KIND: prints the fields of its descriptor
        local digest
        digest=$(sha256sum <"$1" | cut -d' ' -f1)
        ln -s "$(realpath "$1")" "$folder/image/blobs/sha256/$digest"
        echo "\"mediaType\": \"$oci.$2\", \"size\": $(stat -Lc %s "$1"), \"digest\": \"sha256:$digest\""
    }
    for layer in "${@:4}"; do
        layer=$(add_blob "$layer" layer.v1.tar)
        descriptors+=("{$layer}") digests+=("${layer##* }")
    done
    cat >"$folder/config" <<JSON
{"architecture": "$host_architecture", "os": "linux", "rootfs": {"type": "layers", "diff_ids": [${digests[*]}]},
 "config": {"Entrypoint": ["$entrypoint"], "Env": ["PATH=/usr/sbin:/usr/bin:/sbin:/bin"]}}
JSON
    cat >"$folder/manifest" <<JSON
{"schemaVersion": 2, "mediaType": "$oci.manifest.v1+json",
 "config": {$(add_blob "$folder/config" config.v1+json)}, "layers": [${descriptors[*]}]}
JSON
    cat >"$folder/image/index.json" <<JSON
{"schemaVersion": 2, "manifests": [{$(add_blob "$folder/manifest" manifest.v1+json),
 "annotations": {"io.containerd.image.name": "$name", "org.opencontainers.image.ref.name": "$name"}}]}
JSON
    echo '{"imageLayoutVersion": "1.0.0"}' >"$folder/image/oci-layout"
    tar -chf "$file" -C "$folder/image" oci-layout index.json blobs
)

# write_layer FILE DIR
write_layer() { tar -cf "$1" --owner=0 --group=0 --sort=name --mtime=@0 -C "$2" .; }
