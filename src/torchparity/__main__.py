from torchparity.cli.main import main

main()
