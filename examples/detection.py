"""Finds objects in an image with a converted detector, draws them, and compares with PyTorch.

    python examples/detection.py photo.jpg boxes.png [--model detr|fasterrcnn-mobilenet|fasterrcnn-resnet50]

The engine takes any image whose sides are within --sides (default 200 to 1400 pixels).
"""

import argparse
import time

import torch
import torchvision.transforms.functional as images
import transformers
from PIL import Image, ImageDraw, ImageOps
from torchvision.models import detection
from torchvision.ops import box_convert, box_iou

import torch2engine as t2e

RCNNS = {
    "fasterrcnn-mobilenet": detection.fasterrcnn_mobilenet_v3_large_fpn,
    "fasterrcnn-resnet50": detection.fasterrcnn_resnet50_fpn,
}


def detr(image, tiny):
    """The model, its argument and that argument's name, the class names, and how to read its result."""
    if tiny:
        backbone = transformers.ResNetConfig(hidden_sizes=[8] * 4, depths=[1] * 4, out_features=["stage4"])
        config = transformers.DetrConfig(backbone_config=backbone, d_model=32, encoder_layers=1, decoder_layers=1)
        model = transformers.DetrForObjectDetection(config)
    else:
        model = transformers.DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50")

    def read(result):
        scores, labels = result.logits[0].softmax(-1)[:, :-1].max(-1)
        boxes = box_convert(result.pred_boxes[0], "cxcywh", "xyxy")
        return boxes * boxes.new_tensor(image.size * 2), labels, scores

    pixels = images.normalize(images.to_tensor(image), [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    return model, pixels[None], "pixel_values", model.config.id2label, read


def faster_rcnn(name, image, tiny):
    small = {"weights_backbone": None, "num_classes": 3, "min_size": 96, "rpn_post_nms_top_n_test": 10}
    model = RCNNS[name](**small) if tiny else RCNNS[name](weights="DEFAULT")
    classes = detection.FasterRCNN_ResNet50_FPN_Weights.DEFAULT.meta["categories"]
    keys = ("boxes", "labels", "scores")
    return model, [images.to_tensor(image)], "images.0", classes, lambda result: [result[0][key] for key in keys]


def timed(model, argument, read, calls):
    """The detections, on the CPU, and the best time of a call in milliseconds."""
    times = []
    for _ in range(calls):
        start = time.perf_counter()
        found = [part.cpu() for part in read(model(argument))]
        times.append(1000 * (time.perf_counter() - start))
    return found, min(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("image")
    parser.add_argument("output")
    parser.add_argument("--model", choices=["detr", *RCNNS], default="detr")
    parser.add_argument("--sides", type=int, nargs=2, default=[200, 1400], metavar=("LEAST", "MOST"))
    parser.add_argument("--threshold", type=float, default=0.7, help="the least score that is drawn")
    parser.add_argument("--tiny", action="store_true", help="a small model with random weights; downloads nothing")
    arguments = parser.parse_args()
    try:
        image = ImageOps.exif_transpose(Image.open(arguments.image)).convert("RGB")
    except OSError as error:
        parser.error(f"cannot read the image: {error}")
    least, most = arguments.sides
    if not all(least <= side <= most for side in image.size):
        parser.error(f"the image is {image.width}x{image.height}, but sides must be {least} to {most}; see --sides")

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    is_detr = arguments.model == "detr"
    loaded = detr(image, arguments.tiny) if is_detr else faster_rcnn(arguments.model, image, arguments.tiny)
    model, argument, name, classes, read = loaded
    model = model.eval().requires_grad_(False).to(device)
    argument = argument.to(device) if is_detr else [argument[0].to(device)]
    profile = {"height": (least, image.height, most), "width": (least, image.width, most)}
    fast = t2e.convert(model, argument, dynamic_axes={name: {-2: "height", -1: "width"}}, profiles=profile)
    print(fast.report)

    calls = 20 if device == "cuda" else 1
    (boxes, labels, scores), ours = timed(fast, argument, read, calls)
    (wanted, _, wanted_scores), theirs = timed(model, argument, read, calls)
    shown, wanted = scores >= arguments.threshold, wanted[wanted_scores >= arguments.threshold]
    matched = (box_iou(wanted, boxes[shown]) > 0.98).any(1).sum()
    print(f"{shown.sum()} boxes; {matched} of PyTorch's {len(wanted)} are among them")
    print(f"{ours:.1f} ms on {fast.backend}, {theirs:.1f} ms in PyTorch on {device}")
    draw = ImageDraw.Draw(image)
    for box, label, score in zip(boxes[shown].tolist(), labels[shown].tolist(), scores[shown].tolist(), strict=True):
        draw.rectangle(box, outline="lime", width=2)
        draw.text((box[0] + 3, box[1] + 2), f"{classes[label]} {score:.2f}", fill="lime")
    image.save(arguments.output)


if __name__ == "__main__":
    main()
