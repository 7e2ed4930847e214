from quant_pipeline.cli.main import main

main(prog_name="quant-pipeline")
