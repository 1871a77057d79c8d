CONTAINER_TOOL ?= $(firstword $(foreach tool,podman buildah docker,$(shell command -v $(tool))))
IMAGE_PREFIX ?= localhost/kmm-
IMAGE_TAG ?= $(VERSION)
IMAGES := image-manager image-worker image-signer

.PHONY: image $(IMAGES)

image: $(IMAGES)

$(IMAGES): image-%:
	$(if $(CONTAINER_TOOL),,$(error Building an image needs podman, buildah or docker))
	BUILDAH_LAYERS=true $(CONTAINER_TOOL) build -f Containerfile --target $* \
		$(if $(IMAGE_BASE),--build-arg BASE=$(IMAGE_BASE)) $(IMAGE_FLAGS) \
		-t $(IMAGE_PREFIX)$*:$(IMAGE_TAG) .
